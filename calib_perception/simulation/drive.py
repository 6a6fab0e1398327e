"""A simulated, labelled drive along a straight street on the x axis, with the ego lane at y = 0."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from calib_perception.detections import Header
from calib_perception.geometry.boxes import count_points_in_boxes
from calib_perception.ground_truth import Difficulty, GroundTruth, LabelledScan
from calib_perception.simulation import people, scenery, vehicles
from calib_perception.simulation.camera import SimulatedCamera
from calib_perception.simulation.lidar import Lidar
from calib_perception.simulation.shapes import PlacedShape, Shape
from calib_perception.utils.arrays import Array

BLOCKAGE_DEG = (10.0, 80.0)
"""The azimuth interval that the injected blockage hides, as mud on the sensor window would."""
_PERIOD_NS = 100_000_000
_EGO_SPEED_MPS = 8.0
_MIN_POINTS = 5  # an object with fewer returns is labelled, but ignored


@dataclass(frozen=True)
class _Actor:
    shape: Shape
    x: float
    y: float
    yaw: float
    speed: float  # along x, in m/s

    def compute_pose(self, time_s: float, lidar_height: float) -> PlacedShape:
        x = self.x + (self.speed - _EGO_SPEED_MPS) * time_s
        return PlacedShape(self.shape, np.array([x, self.y, -lidar_height], float), self.yaw)


@dataclass(frozen=True)
class SimulatedDrive:
    """An iterable of `frames` labelled scans at 10 Hz, deterministic for a given `seed`."""

    frames: int = 80
    seed: int = 0
    lidar: Lidar = Lidar()
    blocked_frames: range = range(0)
    """The indices of the frames with the injected blockage."""
    include_ego_vehicle: bool = False
    """Whether scans include returns from the ego vehicle."""
    camera: SimulatedCamera | None = None

    def __len__(self) -> int:
        return self.frames

    def __iter__(self) -> Iterator[LabelledScan]:
        rng, lidar = np.random.default_rng(self.seed), self.lidar
        actors = _populate_street(rng, self.frames * _PERIOD_NS / 1e9, lidar.max_range)
        if self.include_ego_vehicle:
            ego_vehicle = vehicles.make_ego_vehicle(rng, lidar.height)
            actors.append(_Actor(ego_vehicle, 0, 0, 0, _EGO_SPEED_MPS))
        for frame in range(self.frames):
            time_s = frame * _PERIOD_NS / 1e9
            shapes = [actor.compute_pose(time_s, lidar.height) for actor in actors]
            shapes = [shape for shape in shapes if abs(shape.position[0]) < lidar.max_range]
            points = lidar.simulate_scan(shapes, rng)
            if frame in self.blocked_frames:
                azimuth = np.degrees(np.arctan2(points[:, 1], points[:, 0]))
                points = points[(azimuth < BLOCKAGE_DEG[0]) | (azimuth > BLOCKAGE_DEG[1])]
            labels = self._make_labels(shapes, points, frame)
            image = self.camera.render_image(shapes) if self.camera else None
            yield LabelledScan(labels.header, points, labels, image)

    def _make_labels(self, shapes: list[PlacedShape], points: Array, frame: int) -> GroundTruth:
        objects = [placed for placed in shapes if placed.shape.class_name]
        boxes = np.reshape([(*xyz, *shape.size, yaw) for shape, xyz, yaw in objects], (-1, 7))
        boxes[:, 2] += boxes[:, 5] / 2
        return GroundTruth(
            header=Header((frame + 10) * _PERIOD_NS, "lidar"),
            classes=np.array([placed.shape.class_name for placed in objects], str),
            boxes=boxes,
            ignored=count_points_in_boxes(boxes, points[:, :3]) < _MIN_POINTS,
            difficulties=np.full(len(objects), Difficulty.UNRATED, np.uint8),
            drive=f"simulated_{self.seed}",
            follows_previous=frame > 0,
        )


DEMO_DRIVE = SimulatedDrive(frames=80, seed=1, blocked_frames=range(45, 50))


def _populate_street(rng: Generator, duration_s: float, max_range: float) -> list[_Actor]:
    """Create actors that fill `max_range` metres around the ego vehicle for the whole drive."""
    actors: list[_Actor] = []

    def add_row(
        factories: Sequence[Callable[[Generator], Shape]],
        y: float,
        spacing_range: tuple[float, float],
        yaw: float = 0.0,
        speed: float = 0.0,
        yaw_sigma: float = 0.0,
    ) -> None:
        displacement = (_EGO_SPEED_MPS - speed) * duration_s
        x = min(0.0, displacement) - max_range
        while (x := x + rng.uniform(*spacing_range)) < max(0.0, displacement) + max_range:
            shape = factories[int(rng.integers(len(factories)))](rng)
            if y != 0 or abs(x) > 8:  # keep clear of the ego vehicle
                y_noise, yaw_noise = rng.normal(0, [0.12, yaw_sigma])
                actors.append(_Actor(shape, x, y + y_noise, yaw + yaw_noise, speed))

    cars = [vehicles.make_car]
    posts = [scenery.make_pole, scenery.make_pole, scenery.make_tree]
    roadside = [scenery.make_hedge, scenery.make_bush, scenery.make_fence, scenery.make_cabinet]
    add_row(cars, 0.0, (14, 60), speed=_EGO_SPEED_MPS)
    add_row(cars, 3.4, (12, 60), yaw=np.pi, speed=-10.0)
    add_row([people.make_cyclist], -2.0, (25, 90), speed=4.0)
    for side, kerb_y, yaw in ((-1, -2.9, 0.0), (1, 5.3, np.pi)):
        if rng.random() < 0.7:  # parallel parking, else perpendicular
            add_row(cars, kerb_y + side * 1.1, (5.8, 16), yaw, yaw_sigma=0.04)
            kerb_y += side * 2.5
        else:
            add_row(cars, kerb_y + side * 2.7, (2.7, 12), side * np.pi / 2, yaw_sigma=0.06)
            kerb_y += side * 5.6
        add_row(posts, kerb_y + side * 0.3, (5, 20))
        add_row([people.make_pedestrian], kerb_y + side * 1.6, (2, 45), yaw, -side * 1.3, 0.2)
        add_row(roadside, kerb_y + side * 3.8, (5, 20), yaw_sigma=0.1)
        add_row([scenery.make_building], kerb_y + side * rng.uniform(9.5, 16), (14, 28))
    return actors
