"""The input pipeline: worker processes augment scenes, and the device crops them into batches."""

import os
from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from calib_perception.geometry.ground import GroundPlane
from calib_perception.simulation.drive import SimulatedDrive
from calib_perception.simulation.lidar import Lidar
from calib_perception.training import pasting
from calib_perception.training.crops import CropBatch, PackedScenes, sample_crops
from calib_perception.training.recipe import Recipe, Source
from calib_perception.training.scenes import IGNORED, TrainingScene, index_classes, prepare_scene
from calib_perception.utils.arrays import Array

_MAX_SCAN_POINTS, _PACKED_POINTS = 30_000, 40_000
_MAX_PASTED_OBJECTS, _MAX_SIMULATED_BOXES = 80, 120
_CROP_CENTRE_COUNT, _OBJECT_CROP_FRACTION = 64, 0.6
_PADDING_M = 1e4
_FIRST_SIMULATION_SEED = 1_000_000  # disjoint from the seeds of the demo and the tests
_POOL_SCENES_PER_CROP, _MAX_POOL_SCENES = 16, 4096
_SCENES_PER_FETCH = 4


class AugmentedScenes(IterableDataset[PackedScenes]):
    """An infinite data set over `scenes` by source name. A source with no scenes is simulated."""

    def __init__(
        self, recipe: Recipe, scenes: dict[str, list[TrainingScene]], seed: list[int]
    ) -> None:
        self.recipe, self._seed, self._scenes = recipe, seed, scenes
        self._class_indices = index_classes(recipe.classes)
        self._cutouts: dict[tuple[str, int], list[pasting.Cutout]] = {}
        box_count = _MAX_SIMULATED_BOXES
        for source_name, source_scenes in scenes.items():
            for scene in source_scenes:
                box_count = max(box_count, len(scene.boxes))
                for cutout in pasting.extract_cutouts(scene):
                    self._cutouts.setdefault((source_name, cutout.label), []).append(cutout)
        self._max_boxes = box_count + _MAX_PASTED_OBJECTS

    def __iter__(self) -> Iterator[PackedScenes]:
        worker = get_worker_info()
        rng = np.random.default_rng([*self._seed, worker.id if worker else 0])
        with threadpool_limits(1, "blas"):
            while True:
                scene = self._sample_scene(rng)
                if len(scene.points):
                    yield self._pack_scene(scene, rng)

    def _sample_scene(self, rng: Generator) -> TrainingScene:
        sources = self.recipe.sources
        weights = np.array([source.share for source in sources.values()])
        source_name = list(sources)[rng.choice(len(weights), p=weights / weights.sum())]
        source, scenes = sources[source_name], self._scenes[source_name]
        scene = scenes[rng.integers(len(scenes))] if scenes else self._simulate_scene(rng)
        scene = scene.crop_sector(_MAX_SCAN_POINTS, rng)
        if scenes and rng.random() < self.recipe.emptied:
            scene = scene.remove_objects(rng)
        index = pasting.AzimuthIndex(scene)
        objects = list(self._sample_cutouts(source, index, rng))
        for name, mean_count in self.recipe.generated.items():
            for _ in range(rng.poisson(mean_count)):
                objects += pasting.simulate_objects(name, self._class_indices.get(name), index, rng)
        scene = pasting.paste_objects(scene, index, objects[:_MAX_PASTED_OBJECTS], rng)
        if rng.random() < source.drop_beams:
            scene = scene.drop_beams(rng)
        return scene.ignore_sparse_boxes()

    def _sample_cutouts(
        self, source: Source, index: pasting.AzimuthIndex, rng: Generator
    ) -> Iterator[pasting.PasteCandidate]:
        for name, mean_count in self.recipe.pasted.items():
            keys = [(source_name, self._class_indices[name]) for source_name in source.paste_from]
            databases = [self._cutouts[key] for key in keys if key in self._cutouts]
            for _ in range(rng.poisson(mean_count) if databases else 0):
                cutouts = databases[rng.integers(len(databases))]
                # Take the nearest of a few: only a near object can be moved to any range.
                sampled = [cutouts[i] for i in rng.integers(len(cutouts), size=rng.integers(1, 4))]
                nearest = min(sampled, key=lambda cutout: cutout.compute_min_distance(index.beams))
                if candidate := nearest.sample_candidate(index, rng):
                    yield candidate

    def _simulate_scene(self, rng: Generator) -> TrainingScene:
        """Simulate a sector of a new street, for a lidar of 16 to 128 beams at a random height."""
        beam_count, azimuth_step = int(16 * 8 ** rng.random()), np.radians(rng.uniform(0.12, 0.36))
        column_count = min(_MAX_SCAN_POINTS // beam_count, int(2.0 / azimuth_step))
        min_azimuth = rng.normal(np.pi * rng.integers(2), 0.6) - column_count * azimuth_step / 2
        lidar = Lidar(
            elevations=tuple(np.linspace(rng.uniform(-26, -13), rng.uniform(2, 15), beam_count)),
            columns=column_count,
            height=rng.uniform(0.7, 2.6),
            azimuths=(min_azimuth, min_azimuth + column_count * azimuth_step),
        )
        seed = _FIRST_SIMULATION_SEED + int(rng.integers(1 << 31))
        (scan,) = SimulatedDrive(1, seed, lidar, include_ego_vehicle=rng.random() < 0.6)
        assert scan.truth is not None
        ground = GroundPlane(np.eye(3), np.array([0, 0, lidar.height]))
        points, reflectance = scan.points[:, :3], scan.points[:, 3]
        scene = prepare_scene(points, reflectance, scan.truth, ground, self.recipe.classes)
        return scene.select_boxes(np.argsort(np.abs(scene.boxes[:, 0]))[:_MAX_SIMULATED_BOXES])

    def _pack_scene(self, scene: TrainingScene, rng: Generator) -> PackedScenes:
        points = scene.points
        if len(points) > _PACKED_POINTS:
            points = points[rng.permutation(len(points))[:_PACKED_POINTS]]
        arrays = (
            _pad_rows(points, _PACKED_POINTS, _PADDING_M).T.copy(),
            _pad_rows(scene.boxes, self._max_boxes, [_PADDING_M] * 2 + [1] * 5).astype(np.float32),
            _pad_rows(scene.labels, self._max_boxes, IGNORED),
            scene.label_mask.copy(),
            _sample_crop_centres(scene, rng).astype(np.float32),
        )
        return PackedScenes(*map(torch.from_numpy, arrays))


def _pad_rows(rows: Array, row_count: int, fill_value: float | list[float]) -> Array:
    padded = np.full((row_count, *rows.shape[1:]), fill_value, rows.dtype)
    padded[: len(rows)] = rows
    return padded


def _sample_crop_centres(scene: TrainingScene, rng: Generator) -> Array:
    objects_xy = scene.boxes[scene.labels != IGNORED, :2]
    object_count = round(_CROP_CENTRE_COUNT * _OBJECT_CROP_FRACTION) if len(objects_xy) else 0
    # The weights compensate for point density, which falls with range.
    points = scene.points[rng.integers(len(scene.points), size=500)].astype(np.float64)
    weights = np.hypot(points[:, 0], points[:, 1]) ** 1.5 * np.where(points[:, 2] > 0.4, 1, 0.1)
    weights /= weights.sum()
    clutter = rng.choice(points[:, :2], _CROP_CENTRE_COUNT - object_count, p=weights)
    return np.concatenate([rng.choice(objects_xy, object_count), clutter])


def iterate_batches(
    dataset: AugmentedScenes, device: torch.device, worker_count: int
) -> Iterator[CropBatch]:
    """Yield batches indefinitely from a ring buffer of scenes on `device`, each cropped often."""
    recipe, batch_size = dataset.recipe, dataset.recipe.batch_size
    grid = recipe.grid.to_square(recipe.crop_cells)
    cell_centres = torch.from_numpy(grid.compute_output_centres()).float().to(device)
    loader = DataLoader(
        dataset, _SCENES_PER_FETCH, num_workers=worker_count, worker_init_fn=_detach_worker
    )
    iterator, capacity = iter(loader), min(_POOL_SCENES_PER_CROP * batch_size, _MAX_POOL_SCENES)
    pool: list[torch.Tensor] = []
    scene_count = crop_count = 0
    while True:
        crop_count += batch_size
        while scene_count <= crop_count // recipe.crops_per_scene + batch_size // 8:
            scenes, start = next(iterator), scene_count % capacity
            pool = pool or [x.new_empty((capacity, *x.shape[1:]), device=device) for x in scenes]
            for buffer, field in zip(pool, scenes, strict=True):
                buffer[start : start + len(field)].copy_(field)
            scene_count += _SCENES_PER_FETCH
        indices = torch.randint(min(scene_count, capacity), (batch_size,), device=device)
        selected = (buffer.index_select(0, indices) for buffer in pool)
        yield sample_crops(PackedScenes(*selected), grid, cell_centres)


def _detach_worker(_worker_id: int) -> None:
    """Leave the process group, so that only the parent gets its signals and stops the workers."""
    os.setpgrp()
