"""Tests of the COCO reader."""

import json

import pytest
from factories import read_payloads

from calib_perception.bags.reader import Bag
from calib_perception.messages import cdr, topics
from calib_perception.offline.labels import read_labels

JPEG = b"\xff\xd8 image data"


@pytest.fixture
def document():
    return {
        "images": [{"id": 9, "file_name": "b.jpg"}, {"id": 4, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "person"}, {"id": 10, "name": "Traffic Light"}],
        "annotations": [
            {"image_id": 4, "category_id": 1, "bbox": [10, 20, 30, 40], "iscrowd": 1},
            {"image_id": 4, "category_id": 10, "bbox": [0, 0, 2, 4]},
        ],
    }


@pytest.fixture
def run_convert(command, document, tmp_path):
    """Return a function that writes `document` as a dataset and converts it to a bag."""

    def convert_dataset(*options, file="annotations/instances_val.json", source="", status=0):
        for directory in ("annotations", "val"):
            (tmp_path / "set" / directory).mkdir(parents=True, exist_ok=True)
        (tmp_path / "set/val/a.jpg").write_bytes(JPEG)
        (tmp_path / "set" / file).write_text(json.dumps(document), encoding="utf-8-sig")
        return command(
            "convert", tmp_path / "set" / source, "-o", tmp_path / "bag", *options, status=status
        )

    return convert_dataset


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("annotations/instances_val.json", ""),
        ("annotations/instances_val.json", "annotations/instances_val.json"),
        ("val/_annotations.coco.json", "val"),
    ],
)
def test_convert_labels_every_image_and_preserves_image_bytes(run_convert, tmp_path, file, source):
    run_convert(file=file, source=source)
    annotated, empty = read_labels(Bag(tmp_path / "bag"), is_3d=False).values()
    assert annotated.classes.tolist() == ["pedestrian", "traffic light"]
    assert annotated.boxes.tolist() == [[25, 40, 30, 40], [1, 2, 2, 4]]
    assert (annotated.ignored.tolist(), len(empty.boxes)) == ([True, False], 0)
    (data,) = read_payloads(tmp_path / "bag", topics.COMPRESSED_IMAGE)
    assert cdr.decode_message(data, cdr.COMPRESSED_IMAGE).data.tobytes() == JPEG


def test_results_topic_has_one_message_per_image(run_convert, tmp_path):
    result = {"image_id": 9, "category_id": 1, "bbox": [1, 1, 2, 2], "score": 0.25}
    (results_file := tmp_path / "YOLO v8.json").write_text(json.dumps([result | {"image_id": 5}]))
    assert "1 images that" in run_convert("--results", results_file, status=2)
    results_file.write_text(json.dumps([result]))
    run_convert("--results", results_file)
    empty_frame, detected_frame = (
        cdr.decode_message(data, cdr.DETECTIONS_2D)
        for data in read_payloads(tmp_path / "bag", "/yolo_v8/detections")
    )
    hypothesis = detected_frame.detections[0].results[0].hypothesis
    assert (empty_frame.detections, hypothesis.class_id, hypothesis.score) == (
        [],
        "pedestrian",
        0.25,
    )


def test_file_name_outside_dataset_directory_is_not_read(run_convert, document, tmp_path):
    (tmp_path / "private.jpg").write_bytes(JPEG)
    document["images"][0]["file_name"] = "../private.jpg"
    document["images"][1]["file_name"] = str(tmp_path / "private.jpg")
    run_convert()
    assert not read_payloads(tmp_path / "bag", topics.COMPRESSED_IMAGE)


@pytest.mark.parametrize(
    ("corrupt_document", "expected_error"),
    [
        (lambda document: document.pop("categories"), "lacks the field 'categories'"),
        (lambda document: document["categories"].pop(), "category_id=10 is not in categories"),
        (lambda document: document["images"].pop(), "image_id=4 is not in images"),
        (lambda document: document["images"][0].update(id=4), "duplicate id"),
        (lambda document: document["annotations"][0].update(bbox=[1, 2, 3]), "malformed"),
        (lambda document: document["annotations"][0].update(bbox=[1, 2, -3, 4]), "negative size"),
    ],
)
def test_invalid_annotation_error_names_file_and_cause(
    run_convert, document, corrupt_document, expected_error
):
    corrupt_document(document)
    output = run_convert(status=2)
    assert expected_error in output
    assert "instances_val.json" in output


def test_unknown_layout_error_lists_supported_layouts(command, tmp_path):
    assert "label_02/" in command("convert", tmp_path, "-o", tmp_path / "bag", status=2)
