"""The loss of accuracy when the same scans have other extrinsics, reflectance or beam counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tqdm import tqdm

from calib_perception.detections import Detections
from calib_perception.evaluation.estimates import MetricEstimates
from calib_perception.evaluation.figures import compute_car_ap
from calib_perception.geometry.boxes import compute_orientations
from calib_perception.geometry.transforms import StaticTransforms, Transform, euler_to_rotation
from calib_perception.messages.sensor_data import decode_cloud, encode_cloud
from calib_perception.metrics.labelled import LabelledFrames
from calib_perception.offline.labels import LabelledCloud
from calib_perception.pipeline import LidarPipeline

NEAR_RANGE_M, _BEAM_SPACING_DEG = 40.0, 0.42
_NEAR_AP_KEY = f"car_bev_ap_0.5_within_{NEAR_RANGE_M:g}_m"


@dataclass(frozen=True)
class ScanPerturbation:
    """A rigid transform of a scan, a scale of its reflectance, and a subsampling of its beams."""

    roll_pitch_yaw_deg: tuple[float, float, float] = (0, 0, 0)
    translation_m: tuple[float, float, float] = (0, 0, 0)
    has_extrinsics: bool = False
    reflectance_scale: float = 1
    beam_stride: int = 1


PERTURBATIONS = {
    "as recorded": ScanPerturbation(),
    "in base_link": ScanPerturbation(translation_m=(0.81, -0.32, 1.73)),
    "facing backwards": ScanPerturbation((0, 0, 180)),
    "facing left": ScanPerturbation((0, 0, -90)),
    "tilted by 5 degrees": ScanPerturbation((3, 4, 0)),
    "upside down, tilted, with /tf_static": ScanPerturbation((180, 25, 40), (1, 0, 2), True),
    "intensity times 255": ScanPerturbation(reflectance_scale=255),
    "no intensity": ScanPerturbation(reflectance_scale=0),
    "half the elevations": ScanPerturbation(beam_stride=2),
    "a quarter of the elevations": ScanPerturbation(beam_stride=4),
}


def evaluate_perturbations(
    pipeline: LidarPipeline, frames: Sequence[LabelledCloud]
) -> dict[str, MetricEstimates]:
    """Return the cars' BEV AP under each of `PERTURBATIONS`."""
    rows = {}
    for name, perturbation in tqdm(PERTURBATIONS.items(), "mountings", delay=2):
        pairs = [
            (_detect_objects(pipeline, frame, perturbation), frame.ground_truth) for frame in frames
        ]
        data = LabelledFrames.of(pairs)
        rows[name] = {"car_bev_ap_0.7": compute_car_ap(data, 0.7)}
        rows[name][_NEAR_AP_KEY] = compute_car_ap(data, 0.5, NEAR_RANGE_M)
    return rows


def _detect_objects(
    pipeline: LidarPipeline, frame: LabelledCloud, perturbation: ScanPerturbation
) -> Detections:
    """Perturb and serialize the cloud, and return its detections in the labels' frame."""
    rotation = euler_to_rotation(*np.radians(perturbation.roll_pitch_yaw_deg))
    transform = Transform(rotation, np.array(perturbation.translation_m))
    cloud, inverse, transforms = frame.cloud, transform.inverse(), StaticTransforms()
    reflectance = cloud.compute_reflectance() * perturbation.reflectance_scale
    points = np.column_stack([cloud.points, reflectance])
    if perturbation.beam_stride > 1:
        elevations_deg = np.degrees(np.arctan2(points[:, 2], np.hypot(points[:, 0], points[:, 1])))
        points = points[elevations_deg // _BEAM_SPACING_DEG % perturbation.beam_stride == 0]
    points[:, :3] = transform.apply(points[:, :3])
    if perturbation.has_extrinsics:
        extrinsics = (frame.extrinsics or Transform()).compose(inverse)
        base_frame = pipeline.settings.base_frame
        transforms = transforms.with_transform(cloud.header.frame_id, base_frame, extrinsics)
    output = pipeline.process(decode_cloud(encode_cloud(cloud.header, points)), transforms)

    headings = compute_orientations(output.boxes, output.ground_alignment)[..., 0] @ rotation
    yaw = np.arctan2(headings[:, 1], headings[:, 0])
    boxes = np.column_stack([inverse.apply(output.boxes[:, :3]), output.boxes[:, 3:6], yaw])
    return replace(output, aligned_boxes=boxes, raw_aligned_boxes=boxes, ground_alignment=np.eye(3))
