"""Reader for COCO's JSON: annotated images, and detectors' results for them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from calib_perception.datasets import frames
from calib_perception.detections import Detections, Header
from calib_perception.errors import InputError
from calib_perception.ground_truth import GroundTruth
from calib_perception.utils.arrays import Array
from calib_perception.utils.class_names import ClassNameMap
from calib_perception.utils.files import list_files, read_json, translate_field_errors

_CLASS_MAP = ClassNameMap.parse("person=pedestrian")


def list_annotation_files(path: Path) -> list[Path]:
    """Return `path` itself, the splits of COCO's standard layout, or a labelling tool's export."""
    if path.is_file():
        return [path] if path.suffix.lower() == ".json" else []
    files = list(list_files(path / "annotations", {".json"}).values())
    instances = [file for file in files if file.name.startswith("instances_")]
    return instances or files or list(list_files(path, {".json"}).values())


def read_dataset(path: Path, result_paths: Sequence[Path]) -> frames.DatasetRecording:
    """Read the annotations at `path`, with one detections topic for each result file."""
    result_files = frames.assign_result_topics(result_paths)
    results = {name: _group_by_image(read_json(file), file) for name, file in result_files.items()}
    dataset, stamps_ns = frames.DatasetRecording(str(path)), count(frames.START_NS, frames.GAP_NS)
    all_image_ids: set[Any] = set()
    for file in list_annotation_files(path):
        if file.resolve() in result_files.values():
            continue
        if not isinstance(document := read_json(file), dict):
            raise InputError(f"{file} is not a COCO annotation file; pass results with --results")
        with translate_field_errors(file):
            names = {item["id"]: _CLASS_MAP([item["name"]])[0] for item in document["categories"]}
            annotations = _group_by_image(document["annotations"], file)
            images = sorted(document["images"], key=lambda i: (len(i["file_name"]), i["file_name"]))
            image_ids = {image["id"] for image in images}
            if unknown_ids := annotations.keys() - image_ids:
                raise ValueError(f"annotation image_id={unknown_ids.pop()!r} is not in images")
            if len(image_ids) < len(images) or (result_paths and image_ids & all_image_ids):
                raise ValueError("images has a duplicate id")
        all_image_ids |= image_ids
        # A detector without any result in a split was not run on that split.
        topics = [topic for topic in results if not image_ids.isdisjoint(results[topic])]
        for image in images:
            header = Header(next(stamps_ns), frames.CAMERA_FRAME)
            dataset.add_sensor_data(header.stamp_ns, None, _find_image(file, image["file_name"]))
            for topic in topics:
                with translate_field_errors(result_files[topic]):
                    entries = results[topic][image["id"]]
                    classes, boxes = _parse_objects(entries, names)
                    scores = [entry["score"] for entry in entries]
                    dataset.add_results(topic, Detections.plain(classes, scores, boxes, "", header))
            with translate_field_errors(file):
                entries, video_id = annotations[image["id"]], image.get("video_id", "")
                drive = f"{file.resolve().parent.name}/{file.stem}/{video_id}".rstrip("/")
                labels = GroundTruth.plain(*_parse_objects(entries, names), drive, header)
                is_crowd = np.array([entry.get("iscrowd", 0) for entry in entries], int)
                dataset.add_labels(replace(labels, ignored=is_crowd.astype(bool)))
    for topic, entries_by_image in results.items():
        if unknown_ids := entries_by_image.keys() - all_image_ids:
            raise InputError(
                f"{result_files[topic]} has results for {len(unknown_ids)} images that {path} does "
                f"not list, such as image_id={unknown_ids.pop()!r}"
            )
    return dataset


def _group_by_image(entries: Any, path: Path) -> dict[Any, list[dict[str, Any]]]:
    if not isinstance(entries, list):
        raise InputError(f"{path} is malformed: its boxes are not a list")
    entries_by_image = defaultdict(list)
    with translate_field_errors(path):
        for entry in entries:
            entries_by_image[entry["image_id"]].append(entry)
    return entries_by_image


def _parse_objects(entries: list[Any], class_names: dict[Any, str]) -> tuple[list[str], Array]:
    """Return the classes, and the boxes (N, 4) as centre and size in pixels."""
    if unknown_ids := {entry["category_id"] for entry in entries} - class_names.keys():
        raise ValueError(f"category_id={unknown_ids.pop()!r} is not in categories")
    boxes = np.array([entry["bbox"] for entry in entries], float).reshape(len(entries), 4)
    boxes[:, :2] += boxes[:, 2:] / 2
    return [class_names[entry["category_id"]] for entry in entries], boxes


def _find_image(annotation_file: Path, file_name: str) -> Path | None:
    """Search only the dataset's directories, even if `file_name` is absolute or contains '..'."""
    name, split = PureWindowsPath(file_name), annotation_file.stem.removeprefix("instances_")
    parts = [name.name] if name.anchor or ".." in name.parts else name.parts
    parent = annotation_file.parent
    root = parent.parent if parent.name == "annotations" else parent
    for directory in (root / split, root / "images" / split, root / "images", root):
        path = directory.joinpath(*parts)
        if path.suffix.lower() in frames.IMAGE_FORMATS and path.is_file():
            return path
    return None
