"""Merging of camera instances: cyclists, duplicate boxes and masks."""

import json
import os
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from calib_perception.camera.instances import COCO_CLASS_IDS, Instances, merge_cyclists
from calib_perception.camera.masks import aggregate_masks, cluster_by_mask
from calib_perception.geometry.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh

CLASSES = tuple(COCO_CLASS_IDS)
RIDER_BOX, BICYCLE_BOX = [100, 100, 30, 80], [100, 130, 70, 50]
COCO_PATH = Path(os.environ.get("COCO_ANNOTATIONS", "absent"))


def create_instances(*objects):
    """Build instances with four identical samples from (class name, score, box) tuples."""
    probabilities = [
        score * np.eye(len(CLASSES))[CLASSES.index(name)] for name, score, _ in objects
    ]
    boxes = np.array([box for *_, box in objects], float)
    return Instances(
        *(np.repeat(np.array(values)[:, None], 4, axis=1) for values in (probabilities, boxes))
    )


def list_classes_and_scores(instances):
    return [
        (CLASSES[label], round(score, 3))
        for label, score in zip(instances.labels, instances.scores, strict=True)
    ]


def test_pedestrian_on_a_bicycle_merges_into_one_cyclist():
    instances = merge_cyclists(
        create_instances(("pedestrian", 0.9, RIDER_BOX), ("bicycle", 0.8, BICYCLE_BOX)), CLASSES
    )
    assert list_classes_and_scores(instances) == [("cyclist", 0.72)]
    assert cxcywh_to_xyxy(instances.boxes[0, 0]).tolist() == [65, 60, 135, 155]
    assert instances.probabilities[0, 0].sum() == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("score", "box"),
    [(0.8, [160, 130, 70, 50]), (0.8, [100, 90, 30, 20]), (0.2, BICYCLE_BOX)],
    ids=["adjacent", "distant", "low score"],
)
def test_unmatched_bicycle_leaves_the_pedestrian_unchanged(score, box):
    instances = merge_cyclists(
        create_instances(("pedestrian", 0.9, RIDER_BOX), ("bicycle", score, box)), CLASSES
    )
    assert [name for name, _ in list_classes_and_scores(instances)] == ["pedestrian", "bicycle"]
    assert instances.boxes[0, 0].tolist() == RIDER_BOX


def test_bicycle_is_assigned_to_one_rider():
    people = [("pedestrian", score, RIDER_BOX) for score in (0.9, 0.7)]
    instances = merge_cyclists(create_instances(*people, ("bicycle", 1, BICYCLE_BOX)), CLASSES)
    assert list_classes_and_scores(instances) == [("cyclist", 0.9), ("pedestrian", 0.7)]


def test_duplicates_merge_with_the_top_score_and_a_weighted_mean_box():
    instances = create_instances(
        ("car", 0.6, [52, 50, 40, 20]), ("car", 0.8, [50, 50, 40, 20]), ("car", 0.01, RIDER_BOX)
    )
    instances = instances.filter_by_score()
    merged = instances.merge_duplicates(instances.compute_box_ious() > 0.7)
    assert list_classes_and_scores(merged) == [("car", 0.8)]
    assert 50 < merged.boxes[0, 0, 0] < 51


def test_mask_deviation_is_nonzero_only_where_samples_differ():
    corners = np.array([[10, 20, 110, 70], [10, 20, 130, 70]], float)
    mask = aggregate_masks(np.ones((2, 28, 28)), corners, (120, 100))
    assert (mask.left, mask.top, mask.probability.shape) == (10, 20, (50, 110))
    assert mask.probability[25, [50, 106]].tolist() == [255, 128]
    assert mask.deviation[25, [50, 106]].tolist() == [0, 128]
    assert 0.04 < mask.uncertainty < 0.07
    union = mask.union(
        aggregate_masks(np.ones((1, 28, 28)), np.array([[0, 0, 15, 30.0]]), (120, 100))
    )
    assert (union.left, union.top) == (0, 0)
    assert union.probability[[10, 10, 45], [5, 60, 60]].tolist() == [255, 0, 255]


def cluster_people(rng, masks):
    """Cluster five noisy proposals per mask, with a mask head that crops the nearest true mask.

    Returns the instance count by box IoU, that by mask IoU, and each true mask's best IoU.
    """
    images = [Image.fromarray(mask.astype(np.float32)) for mask in masks]
    true_corners = np.array([image.getbbox() for image in images], float)

    def predict_masks(corners, _):
        mask_indices = np.abs(corners[:, None] - true_corners).sum(axis=2).argmin(axis=1)
        pairs = zip(mask_indices, corners.tolist(), strict=True)
        return np.stack(
            [images[i].transform((28, 28), Image.Transform.EXTENT, box, 2) for i, box in pairs]
        )

    boxes = np.repeat(xyxy_to_cxcywh(true_corners), 5, axis=0)[:, None]
    noise = rng.normal(0, 0.012, (len(boxes), 1, 4)) + rng.normal(0, 0.005, (len(boxes), 16, 4))
    proposals = Instances(
        np.repeat(rng.uniform(0.6, 1, (len(boxes), 1, 1)), 16, 1),
        boxes + noise * boxes[..., [2, 3, 2, 3]],
    )
    ranked = proposals.filter_by_score()
    by_boxes = ranked.merge_duplicates(ranked.compute_box_ious() > 0.5)
    instances = cluster_by_mask(proposals, predict_masks, images[0].size)
    predicted = np.zeros((len(instances.masks), *masks[0].shape), bool)
    for image, mask in zip(predicted, instances.masks, strict=True):
        rows, columns = mask.probability.shape
        image[mask.top : mask.top + rows, mask.left : mask.left + columns] = mask.probability > 127
    ious = [
        max((mask & label).sum() / (mask | label).sum() for mask in predicted) for label in masks
    ]
    return len(by_boxes.boxes), len(instances.boxes), ious


def test_mask_clustering_separates_people_with_overlapping_boxes(rng):
    def create_mask(*outline):
        image = Image.new("1", (200, 200))
        ImageDraw.Draw(image).polygon(outline, 1)
        return np.array(image)

    occluded = create_mask(30, 20, 140, 20, 60, 180, 30, 180)
    leaning = create_mask(150, 20, 170, 20, 170, 180, 62, 180)
    by_boxes, by_masks, ious = cluster_people(rng, [occluded, leaning & ~occluded])
    assert (by_boxes, by_masks) == (1, 2)
    assert min(ious) > 0.85


@pytest.mark.skipif(
    not COCO_PATH.is_file(), reason="COCO_ANNOTATIONS is not an instances_*.json file"
)
@pytest.mark.filterwarnings("ignore")
def test_mask_clustering_separates_occluded_coco_people(rng):
    document = json.loads(COCO_PATH.read_text())
    sizes = {image["id"]: (image["height"], image["width"]) for image in document["images"]}
    people = []
    for annotation in document["annotations"]:
        if (
            annotation["category_id"] == 1
            and not annotation["iscrowd"]
            and annotation["area"] > 3000
            and len(people) < 60
        ):
            encoded = coco_mask.merge(
                coco_mask.frPyObjects(annotation["segmentation"], *sizes[annotation["image_id"]])
            )
            image = Image.fromarray(coco_mask.decode(encoded))
            people.append(np.pad(image.crop(image.getbbox()).resize((80, 160), 0), 30) > 0)
    results = []
    for front, other in pairwise(people):
        occluded = np.roll(other, (-8, 16), (0, 1)) & ~front
        if occluded.sum() > 0.3 * other.sum():
            results.append(cluster_people(rng, [front, occluded]))
    by_boxes, by_masks, ious = map(np.array, zip(*results, strict=True))
    print(f"{len(results)} pairs: {sum(by_masks == 2)} by masks, {sum(by_boxes == 2)} by boxes")
    assert np.mean(by_boxes == 2) < 0.6 < 0.95 < np.mean(by_masks == 2)
    assert np.median(ious) > 0.8
