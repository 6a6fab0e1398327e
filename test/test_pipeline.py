import numpy as np
import pytest
from factories import HEADER
from scipy.linalg import block_diag
from scipy.spatial.transform import Rotation
from sklearn.metrics import roc_auc_score

from calib_perception.detections import SCORE_FLOOR, Header
from calib_perception.errors import InputError
from calib_perception.evaluation.figures import measure
from calib_perception.geometry.boxes import compute_orientations
from calib_perception.geometry.transforms import StaticTransforms, Transform
from calib_perception.messages.objects import encode_objects
from calib_perception.metrics.labelled import LabelledFrames, match_detections
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.simulation import vehicles
from calib_perception.simulation.drive import SimulatedDrive
from calib_perception.simulation.lidar import Lidar


def detect_objects(pipeline, points):
    return pipeline.process(Cloud(HEADER, np.asarray(points, np.float32)[:, :3]))


def simulate_car_scan(rng, x, y, yaw):
    position = np.array([x, y, -1.73])
    return Lidar().simulate_scan([(vehicles.make_car(rng), position, yaw)], rng)


@pytest.mark.parametrize(
    "lidar",
    [
        Lidar(),
        Lidar(tuple(np.linspace(-22, 8, 32)), 1024, 2.4),
        Lidar(tuple(range(-15, 16, 2)), 1800, 1.2),
        Lidar(tuple(np.linspace(-22, 22, 128)), 1024, 2.0),
    ],
    ids=["64 beams", "32 beams, high", "16 beams, low", "128 beams"],
)
def test_ap_on_unseen_simulated_streets(pipeline, lidar):
    scans = [scan for seed in range(10, 14) for scan in SimulatedDrive(1, seed, lidar)]
    metrics = measure(
        LabelledFrames.of([(detect_objects(pipeline, s.points), s.truth) for s in scans])
    )
    assert metrics["car"].figures["bev_ap_0.5"].value > 60
    assert metrics["pedestrian"].figures["bev_ap_0.5"].value > 20


@pytest.mark.parametrize(("x", "y"), [(67, 0), (-67, 0), (0, 67), (0, -67)])
def test_far_car_is_detected_at_every_bearing(pipeline, rng, x, y):
    detections = detect_objects(pipeline, simulate_car_scan(rng, x, y, yaw=0.8))
    assert np.hypot(detections.boxes[0, 0] - x, detections.boxes[0, 1] - y) < 1.5


def test_output_is_calibrated_ordered_and_positive_definite(pipeline, scans):
    detections = detect_objects(pipeline, scans[0].points)
    assert detections.map_id == pipeline.calibration_map.id
    assert not np.allclose(detections.scores, detections.raw_scores)
    assert np.all(np.diff(detections.scores) <= 0)
    assert detections.scores.min() >= SCORE_FLOOR
    assert np.array_equal(detections.covariances, detections.covariances.transpose(0, 2, 1))
    assert np.linalg.eigvalsh(detections.covariances).min() > 0


def test_output_is_independent_of_earlier_frames_and_heap_layout(pipeline, scans, rng):
    expected = [encode_objects(detect_objects(pipeline, scan.points)) for scan in scans]
    allocations = []
    for index in rng.permutation(len(scans)):
        allocations += [np.empty(size) for size in rng.integers(1, 3000, 5)]
        assert encode_objects(detect_objects(pipeline, scans[index].points)) == expected[index]


@pytest.mark.parametrize("angles", [(0, 0, 0), (0, 6, -4), (90, 5, 0), (180, 0, 0)])
def test_boxes_and_covariances_are_equivariant_to_the_extrinsics(pipeline, scans, angles):
    rotation, offset = Rotation.from_euler("zyx", angles, degrees=True).as_matrix(), [0, 0, 1.73]
    expected = detect_objects(pipeline, scans[0].points).filter_by_score(0.9)
    actual = detect_objects(pipeline, (scans[0].points[:, :3] + offset) @ rotation.T)
    distances = np.linalg.norm(
        expected.boxes[:, None, :3] - (actual.boxes[:, :3] @ rotation - offset), axis=2
    )
    matched = actual.select(distances.argmin(axis=1))

    assert len(expected) > 5
    assert np.median(distances.min(axis=1)) < 0.15
    axes = rotation.T @ compute_orientations(matched.boxes, matched.ground_alignment)
    alignment = np.einsum(
        "nij,nij->nj", axes, compute_orientations(expected.boxes, expected.ground_alignment)
    )
    assert np.median(np.abs(alignment), axis=0) == pytest.approx(1, abs=0.002)
    ratios = np.linalg.solve(
        expected.covariances[:, :3, :3], rotation.T @ matched.covariances[:, :3, :3] @ rotation
    )
    assert np.median(ratios, axis=0) == pytest.approx(np.eye(3), abs=0.35)


@pytest.mark.parametrize("angles", [(180, 0, 0), (30, 25, 180), (0, 90, 0)])
def test_static_transforms_make_the_output_independent_of_the_cloud_frame(pipeline, scans, angles):
    rotation = Rotation.from_euler("zyx", angles, degrees=True).as_matrix()
    translation = np.array([1.2, 0.3, 2])
    base_link_points = scans[0].points[:, :3] + np.float32([0, 0, 1.73])
    expected = pipeline.process(Cloud(Header(0, "base_link"), base_link_points)).filter_by_score(
        0.5
    )
    transforms = StaticTransforms().with_transform(
        "lidar", "base_link", Transform(rotation, translation)
    )
    actual = pipeline.process(
        Cloud(HEADER, ((base_link_points - translation) @ rotation).astype(np.float32)), transforms
    )

    distances = np.linalg.norm(
        expected.boxes[:, None, :3] - (actual.boxes[:, :3] @ rotation.T + translation), axis=2
    )
    matched = actual.select(distances.argmin(axis=1))
    assert len(expected) > 10
    assert np.median(distances.min(axis=1)) < 0.01
    axes = rotation @ compute_orientations(matched.boxes, matched.ground_alignment)
    assert (
        np.median(np.abs(axes - compute_orientations(expected.boxes, expected.ground_alignment)))
        < 0.002
    )
    box_rotation = block_diag(rotation, np.eye(4))
    ratios = np.linalg.solve(
        expected.covariances, box_rotation @ matched.covariances @ box_rotation.T
    )
    assert np.median(ratios, axis=0) == pytest.approx(np.eye(7), abs=0.05)


@pytest.mark.parametrize("bearing", [0.0, 0.8, 2.5])
def test_occluded_far_end_correlates_centre_and_length(pipeline, rng, bearing):
    along = np.array([np.cos(bearing), np.sin(bearing), 0, 0, 0, 0, 0])
    across, length = np.array([-along[1], along[0], 0, 0, 0, 0, 0]), np.eye(7)[3]
    scans = (simulate_car_scan(rng, *35 * along[:2], yaw=bearing) for _ in range(9))
    covariances = np.concatenate(
        [detect_objects(pipeline, points).covariances[:1] for points in scans]
    )
    along_variances = along @ covariances @ along
    assert np.median(along_variances / (across @ covariances @ across)) > 2
    assert (
        np.median(along @ covariances @ length / np.sqrt(along_variances * covariances[:, 3, 3]))
        > 0.6
    )


def test_flip_probability_is_calibrated_and_excluded_from_yaw_variance(pipeline):
    scans = [scan for seed in range(10, 16) for scan in SimulatedDrive(1, seed)]
    is_flipped, predicted, deviations = [], [], []
    for scan in scans:
        detections = detect_objects(pipeline, scan.points)
        matches = match_detections(LabelledFrames.of([(detections, scan.truth)]))
        rows = matches.is_true_positive & (detections.classes == "car")
        is_flipped += list(
            np.cos(detections.boxes[rows, 6] - scan.truth.boxes[matches.matched_labels[rows], 6])
            < 0
        )
        predicted += list(detections.flip_probabilities[rows])
        deviations += list(np.sqrt(detections.covariances[rows, 6, 6]))
    assert roc_auc_score(is_flipped, predicted) > 0.8
    assert np.mean(predicted) == pytest.approx(np.mean(is_flipped), abs=0.07)
    assert np.median(np.array(deviations)[is_flipped]) < 0.3


def test_sample_spread_is_larger_for_low_scores(pipeline, scans):
    detections = detect_objects(pipeline, scans[0].points)
    samples, is_confident = detections.samples, detections.raw_scores > 0.9
    assert samples.counts.min() >= 16
    assert samples.class_means.max(axis=1) == pytest.approx(detections.raw_scores)
    assert np.all((samples.mutual_information > 0) & (samples.mutual_information < samples.entropy))
    for statistic in (samples.class_spread, samples.entropy, samples.box_spread):
        assert np.median(statistic[~is_confident]) > np.median(statistic[is_confident]) > 0


@pytest.mark.parametrize(
    ("height", "frame"), [(1.9, "unlinked"), (2.3, "unlinked"), (0.8, "lidar")]
)
def test_ego_vehicle_and_its_roof_rack_are_not_detected(pipeline, height, frame):
    bumper_extrinsics = Transform(translation=np.array([3.6, 0, height]))
    transforms = StaticTransforms().with_transform(frame, "base_link", bumper_extrinsics)
    for seed in range(5):
        (scan,) = SimulatedDrive(
            1, seed, Lidar(tuple(np.linspace(-40, 8, 64)), 900, height), include_ego_vehicle=True
        )
        detections = pipeline.process(
            Cloud(HEADER, scan.points[:, :3]), transforms
        ).filter_by_score(0.3)
        assert not np.any(
            (np.abs(detections.boxes[:, 0]) < 3) & (np.abs(detections.boxes[:, 1]) < 1)
        )


def test_car_at_the_origin_is_dropped_as_the_ego_vehicle(pipeline, rng):
    points = simulate_car_scan(rng, 8, 0, yaw=0.5)
    assert len(detect_objects(pipeline, points).filter_by_score(0.5)) == 1
    assert len(detect_objects(pipeline, points - [8, 0, 0, 0])) == 0


@pytest.mark.parametrize("points", [np.empty((0, 3)), [[5, 0, 0]], np.full((100, 3), 3.0)])
def test_nearly_empty_cloud_gives_no_confident_detection(pipeline, points):
    assert len(detect_objects(pipeline, points).filter_by_score(0.5)) == 0


def test_cloud_in_a_map_frame_is_rejected(pipeline, scans):
    with pytest.raises(InputError, match="from the origin of the cloud's frame"):
        detect_objects(pipeline, scans[0].points + np.array([400, -1200, 0, 0]))
