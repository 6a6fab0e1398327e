"""Scan-level and copy-paste augmentation, and the crops that are sampled from the result."""

import numpy as np
import pytest
from factories import CLASSES, make_labels

from calib_perception.geometry.boxes import count_points_in_boxes, mask_points_in_box
from calib_perception.geometry.ground import estimate_ground
from calib_perception.geometry.overlap import compute_bev_iou
from calib_perception.simulation.lidar import Lidar
from calib_perception.simulation.shapes import Primitive, Shape
from calib_perception.training.pasting import (
    AzimuthIndex,
    PasteCandidate,
    extract_cutouts,
    paste_objects,
    simulate_objects,
)
from calib_perception.training.scenes import BeamPattern, index_classes, prepare_scene


def build_scene(points, ground_truth):
    xyz = points[:, :3]
    return prepare_scene(xyz, points[:, 3], ground_truth, estimate_ground(xyz), CLASSES)


@pytest.fixture(scope="module")
def scene(scans):
    return build_scene(scans[0].points, scans[0].truth)


def build_panel(x, y, height=1.5):
    """Build a dense panel, 2 m wide, that faces the sensor."""
    offset_y, z = np.mgrid[-1:1:200j, 0.05:height:30j].reshape(2, -1)
    points = np.column_stack([np.full(len(z), x), y + offset_y, z, np.zeros(len(z))])
    return PasteCandidate(np.array([x, y, height / 2, 0.4, 2, height, 0]), points, 0)


def test_pasted_objects_have_points_and_do_not_overlap(scene, rng):
    index, cutouts = AzimuthIndex(scene), list(extract_cutouts(scene))
    candidates = [cutout.sample_candidate(index, rng) for cutout in cutouts * 4]
    pasted = paste_objects(scene, index, filter(None, candidates), rng)
    new_boxes = pasted.boxes[len(scene.boxes) :]
    assert len(new_boxes) > 5
    assert np.median(count_points_in_boxes(new_boxes, pasted.points[:, :3])) > 10
    assert np.triu(compute_bev_iou(pasted.boxes, pasted.boxes), 1)[:, -len(new_boxes) :].max() < 0.1


def test_pasted_objects_occlude_and_are_occluded(rng):
    wall = Shape([Primitive((0, 0, 1.5), (0.2, 6, 3))], (0.2, 6, 3)), np.array([10, 10, -1.73]), 0.8
    road = build_scene(Lidar().simulate_scan([wall], rng), make_labels([]))
    behind_wall, far, near = build_panel(20, 20), build_panel(24, 2), build_panel(12, 0, height=2)
    pasted = paste_objects(road, AzimuthIndex(road), [behind_wall, far, near], rng)

    assert pasted.boxes[:, 0].tolist() == [12, 24]
    far_points = pasted.points[mask_points_in_box(far.box, pasted.points[:, :3])]
    assert far_points[:, 1].min() == pytest.approx(2, abs=0.2)
    shadow = np.array([[16, 0, 0, 6, 1.5, 1, 0]])
    before, after = (
        count_points_in_boxes(shadow, scene.points[:, :3])[0] for scene in (road, pasted)
    )
    assert after < 0.1 * before


@pytest.mark.parametrize("beam_count", [16, 64])
def test_beam_pattern_reproduces_the_lidar_ray_density(rng, beam_count):
    lidar = Lidar(tuple(np.linspace(-15, 15, beam_count)), range_noise=0)
    wall = Shape([Primitive((0, 0, 10), (1, 30, 20))], (1, 30, 20)), np.array([30, 0, -1.73]), 0.0
    beams = BeamPattern.from_points(lidar.simulate_scan([wall], rng)[:, :3] + [0, 0, 1.73], 1.73)
    target, position = (
        Shape([Primitive((0, 0, 1), (2, 2, 2))], (2, 2, 2)),
        np.array([-8.0, 9, -1.73]),
    )
    expected_hits = np.count_nonzero(
        lidar.simulate_scan([(target, position, 0.0)], rng)[:, 3] == 0.5
    )
    ray_samples = [beams.sample_rays(position, target.radius, 2, rng) for _ in range(10)]
    hits = [np.isfinite(target.cast_rays(position, 0.0, rays, rng)).sum() for rays in ray_samples]
    assert np.mean(hits) == pytest.approx(expected_hits, rel=0.2)


@pytest.mark.parametrize("name", CLASSES)
def test_simulated_points_lie_inside_their_boxes(scene, rng, name):
    index = AzimuthIndex(scene)
    inside_fractions = [
        mask_points_in_box(candidate.box, candidate.points[:, :3], 0.15).mean()
        for _ in range(30)
        for candidate in simulate_objects(name, 0, index, rng)
        if len(candidate.points) > 20
    ]
    assert len(inside_fractions) > 8
    assert np.mean(inside_fractions) > 0.95


def test_drop_beams_subsamples_the_scan(scene, rng):
    assert 0.15 < len(scene.drop_beams(rng).points) / len(scene.points) < 0.55


def test_crop_sector_masks_out_the_removed_boxes(scene, rng):
    sector = scene.crop_sector(10_000, rng)
    assert 9_900 < len(sector.points) <= 10_000
    cells = (scene.boxes[:, :2] + 100).astype(int).T
    is_kept = np.isin(scene.boxes[:, 0], sector.boxes[:, 0])
    assert is_kept.any()
    assert not is_kept.all()
    assert not sector.label_mask[tuple(cells)][~is_kept].any()


def test_neighbouring_class_keeps_its_index_when_listed():
    assert index_classes(["car"])["van"] == 0
    assert index_classes(["car", "van"])["van"] == 1


def test_crop_augmentation_keeps_boxes_aligned_with_points(scene):
    torch = pytest.importorskip("torch")
    from calib_perception.training.loader import AugmentedScenes, iterate_batches
    from calib_perception.training.recipe import Recipe

    torch.manual_seed(0)
    recipe = Recipe.from_document({"sources": {"real": {}}, "generated": {"car": 3}, "emptied": 0})
    dataset = AugmentedScenes(recipe, {"real": [scene]}, [0])
    crops = next(iterate_batches(dataset, torch.device("cpu"), 0))
    inside_fractions = []
    for image, boxes, class_indices in zip(
        crops.images.numpy(), crops.boxes.numpy(), crops.labels.numpy(), strict=True
    ):
        occupied_xy = (np.argwhere((image[..., 5:8] != 128).any(axis=2)) + 0.5) * 0.2 - 11.2
        for box in boxes[class_indices == 0]:
            points = np.column_stack([occupied_xy, np.full(len(occupied_xy), box[2])])
            if (nearby_count := mask_points_in_box(box, points, margin=0.45).sum()) > 15:
                inside_fractions.append(
                    mask_points_in_box(box, points, margin=0.15).sum() / nearby_count
                )
    assert len(inside_fractions) > 20
    assert np.mean(inside_fractions) > 0.93
