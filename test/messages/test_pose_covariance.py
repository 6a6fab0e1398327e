"""Published poses and covariances, after the transform that tf2 applies to them."""

import numpy as np
import pytest
from factories import HEADER, make_car_box, make_detections
from scipy.linalg import block_diag
from scipy.spatial.transform import Rotation

from calib_perception.geometry.transforms import StaticTransforms, Transform
from calib_perception.messages import cdr
from calib_perception.messages.autoware import encode_autoware
from calib_perception.messages.vision import encode_detections
from calib_perception.messages.visualization import encode_markers
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.settings.groups import CalibratorSettings
from calib_perception.stages.calibrator import CalibratorStage

UPSIDE_DOWN = Rotation.from_euler("x", 180, degrees=True)


def read_poses(data, type_name):
    message = cdr.decode_message(data, type_name)
    if type_name == cdr.AUTOWARE:
        return [entry.kinematics.pose_with_covariance for entry in message.objects]
    return [entry.results[0].pose for entry in message.detections]


def transform_poses(poses, rotation, translation=(0, 0, 0)):
    """Transform as tf2_geometry_msgs does, which rotates each 3x3 block of the covariance."""
    points, quaternions = [p.pose.position for p in poses], [p.pose.orientation for p in poses]
    jacobian = block_diag(rotation.as_matrix(), rotation.as_matrix())
    return (
        rotation.apply([(point.x, point.y, point.z) for point in points]) + translation,
        (rotation * Rotation.from_quat([(q.x, q.y, q.z, q.w) for q in quaternions])).as_matrix(),
        jacobian @ np.reshape([pose.covariance for pose in poses], (-1, 6, 6)) @ jacobian.T,
    )


def test_small_tilt_preserves_the_yaw_deviation():
    frame = make_detections([make_car_box()])
    frame.covariances[0, 6, 6] = np.radians(2) ** 2
    poses = read_poses(encode_detections(frame), cdr.DETECTIONS)
    *_, (covariance,) = transform_poses(poses, Rotation.from_euler("y", 0.5, degrees=True))
    assert np.degrees(np.sqrt(covariance.diagonal()[3:])) == pytest.approx([1.2, 1.2, 2], abs=0.01)


def test_inverted_lidar_preserves_the_sign_of_the_y_yaw_correlation():
    frame = make_detections([make_car_box()], ground_alignment=UPSIDE_DOWN.as_matrix())
    frame.covariances[0, 1, 6] = frame.covariances[0, 6, 1] = -0.0065  # its y is base_link's -y
    poses = read_poses(encode_detections(frame), cdr.DETECTIONS)
    *_, (covariance,) = transform_poses(poses, UPSIDE_DOWN)
    assert covariance[1, 5] / np.sqrt(covariance[1, 1] * covariance[5, 5]) == pytest.approx(0.65)


@pytest.mark.parametrize("seed", range(6))
def test_poses_in_base_link_are_invariant_to_extrinsics(pipeline, scans, seed):
    rng = np.random.default_rng(seed)
    rotation = Rotation.from_quat(rng.normal(size=4)) if seed else UPSIDE_DOWN
    translation = rng.uniform([-2, -1, 0.5], [2, 1, 3])
    points = scans[seed].points[:, :3] + [0, 0, 1.73] - translation

    def detect_objects(orientation):
        extrinsics = Transform(orientation.as_matrix(), translation)
        cloud = Cloud(HEADER, orientation.inv().apply(points).astype(np.float32))
        transforms = StaticTransforms().with_transform(HEADER.frame_id, "base_link", extrinsics)
        return pipeline.process(cloud, transforms)

    rotated, upright = (
        detect_objects(rotation),
        detect_objects(Rotation.identity()).filter_by_score(0.5),
    )
    assert len(upright) > 10
    for encode, type_name in ((encode_detections, cdr.DETECTIONS), (encode_autoware, cdr.AUTOWARE)):
        expected = transform_poses(
            read_poses(encode(upright), type_name), Rotation.identity(), translation
        )
        actual = transform_poses(read_poses(encode(rotated), type_name), rotation, translation)
        nearest = np.linalg.norm(expected[0][:, None] - actual[0], axis=2).argmin(axis=1)
        deviations = np.sqrt(expected[2].diagonal(axis1=1, axis2=2))
        scales = 1, 1, deviations[:, :, None] * deviations[:, None]
        for values, reference, scale, tolerance in zip(
            actual, expected, scales, (0.01, 0.01, 0.05), strict=True
        ):
            # Rounding moves a few points into other cells, which changes a few boxes.
            errors = np.abs((values[nearest] - reference) / scale).reshape(len(nearest), -1)
            assert np.quantile(errors.max(axis=1), 0.8) < tolerance


@pytest.mark.parametrize("roll", [20, 160])
@pytest.mark.parametrize(
    ("encode", "type_name", "output"),
    [
        (encode_detections, cdr.DETECTIONS, "detections"),
        (encode_autoware, cdr.AUTOWARE, "detected_objects"),
    ],
)
def test_external_yaw_variance_is_about_the_vertical_axis_of_the_box(
    detector_map, roll, encode, type_name, output
):
    extrinsics = Rotation.from_euler("x", roll, degrees=True)
    frame = make_detections([make_car_box(yaw=0.4)], ground_alignment=extrinsics.as_matrix())
    calibrator = CalibratorStage(CalibratorSettings(calibration=str(detector_map)))
    result = calibrator.process(encode(frame), type_name, StaticTransforms())
    poses = read_poses(result.encoders[output](), type_name)
    *_, (covariance,) = transform_poses(poses, extrinsics)
    assert covariance[3:5] == pytest.approx(np.radians(1.2) ** 2 * np.eye(6)[3:5], abs=1e-12)


def test_marker_ellipse_is_parallel_to_the_ground_for_a_rotated_lidar():
    extrinsics = Rotation.from_euler("y", 90, degrees=True)
    frame = make_detections([make_car_box()], ground_alignment=extrinsics.as_matrix())
    frame.covariances[0, 2, 2] = 0.04  # the cloud's z is base_link's x
    ellipse = cdr.decode_message(encode_markers(frame), cdr.MARKERS).markers[2]
    offsets = extrinsics.apply([(p.x, p.y, p.z) for p in ellipse.points] - frame.boxes[0, :3])
    assert offsets.max(axis=0) == pytest.approx(4.605**0.5 * np.array([0.2, 0.1, 0]), abs=1e-4)
