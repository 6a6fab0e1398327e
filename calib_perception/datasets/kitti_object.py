"""Reader for KITTI's object layout: velodyne/ or image_2/, label_2/, calib/ and drives.csv."""

import csv
import io
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from calib_perception.datasets import frames, kitti
from calib_perception.datasets.kitti import KittiCalibration, KittiLabel
from calib_perception.datasets.kitti_drafts import find_unedited, read_class_names
from calib_perception.detections import Detections, Header
from calib_perception.errors import InputError
from calib_perception.ground_truth import DRAFT, Difficulty
from calib_perception.utils.files import list_files, match_suffix_case, read_text

log = logging.getLogger(__name__)

SCAN_DIRECTORY, IMAGE_DIRECTORY = "velodyne", "image_2"
DRAFT_DIRECTORY, RESULT_DIRECTORY = "drafts", "results"
LABELLED_360 = "all_round"
_YES_VALUES = {"yes", "y", "true", "1", "x", "ok", "done", "checked", "\N{CHECK MARK}"}
_NO_VALUES = {"", "no", "n", "false", "0", "-", "todo"}


def read_dataset(root: Path) -> frames.DatasetRecording:
    """Read the frames in `root`, grouped by drive if a drives.csv assigns them to drives."""
    scans = list_files(root / SCAN_DIRECTORY, {".bin"})
    images = list_files(root / IMAGE_DIRECTORY, frames.IMAGE_FORMATS)
    if not (names := list(scans | images)):
        raise InputError(f"{root} has no {SCAN_DIRECTORY}/*.bin and no image in {IMAGE_DIRECTORY}/")
    rows = {name: {"drive": root.resolve().name} for name in names}
    if (drives_file := match_suffix_case(root / "drives.csv")).exists():
        rows = _read_drives(drives_file, names)
    names.sort(key=lambda name: (rows[name]["drive"], len(name), name))

    read_labels = partial(_read_labels, class_names=read_class_names(root))
    paths = list_files(root / "label_2", {".txt"})
    labels = {name: read_labels(paths[name], name in scans) for name in names if name in paths}
    objects = [label for lines in labels.values() for label in lines if label.is_object]
    max_column = max((label.bbox[2] for label in objects), default=0.0)
    is_360 = sum(label.bottom_centre[2] < 0 for label in objects) > 0.05 * len(objects)
    # Other datasets fill the image box and occlusion with placeholders that meet no level.
    is_rated = any(label.difficulty != Difficulty.BEYOND_HARD for label in objects)

    dataset, drafts = frames.DatasetRecording(str(root)), _DraftChecker(root, read_labels)
    stamp_ns, used_stamps_ns = frames.START_NS - frames.GAP_NS, set[int]()
    for previous, name in zip([None, *names], names, strict=False):
        row, scan, image = rows[name], scans.get(name), images.get(name)
        is_consecutive = previous is not None and _is_next_frame(previous, name, rows)
        stamp_ns += frames.PERIOD_NS if is_consecutive else frames.GAP_NS
        if stamp_text := row.get("stamp_ns"):
            stamp_ns = _parse_stamp(stamp_text, drives_file)
        while stamp_ns in used_stamps_ns:  # drives' clocks can coincide; labels are keyed by stamp
            stamp_ns += 1
        used_stamps_ns.add(stamp_ns)
        lidar, camera = frames.make_headers(stamp_ns)
        calibration, calibration_file = None, match_suffix_case(root / "calib" / f"{name}.txt")
        results_topic = row.get("detections")
        if scan and (name in labels or results_topic or (image and calibration_file.exists())):
            calibration = KittiCalibration(calibration_file)
        projection = calibration.projection if calibration else None
        dataset.add_sensor_data(stamp_ns, scan, image, projection)

        ground_truths = []
        if name in labels and calibration:
            ground_truths.append(calibration.make_ground_truth_3d(labels[name], lidar, max_column))
        if name in labels and image:
            ground_truths.append(kitti.make_ground_truth_2d(labels[name], camera))
        covers_scan = is_360 or row.get("labelled", "").lower() == LABELLED_360
        for ground_truth in ground_truths:
            is_3d, difficulties = ground_truth.header is lidar, ground_truth.difficulties
            ground_truth = replace(
                ground_truth,
                difficulties=difficulties if is_rated else np.zeros_like(difficulties),
                drive=row["drive"],
                follows_previous=is_consecutive,
                view=None if is_3d and covers_scan else ground_truth.view,
                selection=drafts.classify_frame(name, row, labels[name], is_3d, name in scans),
            )
            dataset.add_labels(ground_truth)
        if results_topic:
            results = read_labels(
                match_suffix_case(root / RESULT_DIRECTORY / f"{name}.txt"), name in scans
            )
            detections = _make_detections(results, calibration, lidar if scan else camera)
            dataset.add_results(results_topic, detections)
    drafts.log_warnings()
    return dataset


def _read_labels(path: Path, require_3d: bool, class_names: Mapping[str, str]) -> list[KittiLabel]:
    """Read a label file, and restore the class names that an export had to change."""
    return [
        kitti.parse_label(tokens, location, require_3d, class_names)
        for location, tokens in kitti.tokenize_lines(path)
    ]


def _make_detections(
    results: list[KittiLabel], calibration: KittiCalibration | None, header: Header
) -> Detections:
    compute_boxes = calibration.compute_boxes_3d if calibration else kitti.compute_boxes_2d
    classes, scores = [line.class_name for line in results], [line.score for line in results]
    return Detections.plain(classes, scores, compute_boxes(results), "", header)


class _DraftChecker:
    """Compares labels with the drafts that an export wrote, to find unedited ones."""

    def __init__(self, root: Path, read_labels: Callable[[Path, bool], list[KittiLabel]]) -> None:
        self._root, self._box_count, self._unedited_count = root, 0, 0
        self._paths, self._read_labels = list_files(root / DRAFT_DIRECTORY, {".txt"}), read_labels
        self._unknown_values: set[str] = set()

    def classify_frame(
        self, name: str, row: dict[str, str], labels: list[KittiLabel], is_3d: bool, has_scan: bool
    ) -> str:
        """Return DRAFT for an unedited, unchecked frame, and otherwise the selection in `row`."""
        selection = _normalize_keyword(row.get("selection", ""))
        if name not in self._paths:
            return selection
        drafts = self._read_labels(self._paths[name], has_scan)
        if has_scan and not is_3d:
            # A 3D labelling tool neither edits image boxes nor adds new ones.
            visible_labels = [label for label in labels if label.is_in_image]
            return DRAFT if find_unedited(visible_labels, drafts, is_3d).all() else selection
        is_unedited = find_unedited(labels, drafts, is_3d)
        checked_value = row.get("checked", "").lower()
        if is_unedited.all() and len(labels) == len(drafts) and checked_value not in _YES_VALUES:
            self._unknown_values |= {checked_value} - _NO_VALUES
            return DRAFT
        self._box_count += len(labels)
        self._unedited_count += int(is_unedited.sum())
        return selection

    def log_warnings(self) -> None:
        """Warn about unknown `checked` values, and unedited boxes in corrected frames."""
        if values := ", ".join(map(repr, sorted(self._unknown_values)[:5])):
            log.warning("%s: checked=%s in drives.csv is read as no, not yes", self._root, values)
        if self._unedited_count:
            log.warning(
                "%s: %d of the %d boxes in corrected frames are unedited drafts. Each counts as a "
                "perfect detection, so covariances are underestimated",
                *(self._root, self._unedited_count, self._box_count),
            )


def _is_next_frame(previous: str, name: str, rows: dict[str, dict[str, str]]) -> bool:
    """Return whether both frames are of one drive, and their trailing numbers are consecutive."""
    first, second = (re.fullmatch(r"(.*?)(\d+)", text) for text in (previous, name))
    if not (first and second and rows[previous]["drive"] == rows[name]["drive"]):
        return False
    return first[1] == second[1] and int(first[2]) + 1 == int(second[2])


def _parse_stamp(text: str, path: Path) -> int:
    if not (text.isdecimal() and int(text) < 2**31 * 10**9):
        raise InputError(
            f"{path}: stamp_ns={text} must be an integer in [0, 2**31 * 10**9); a spreadsheet "
            "rounds it unless the column is opened as text"
        )
    return int(text)


def _read_drives(path: Path, frame_names: list[str]) -> dict[str, dict[str, str]]:
    """Return each frame's row of drives.csv, keyed by column name."""
    header, table = _read_table(path)
    rows: dict[str, dict[str, str]] = {}
    for cells in table:
        row = dict(zip(header, cells, strict=False))
        if not (frame := row.get("frame")):
            continue
        row["drive"] = " ".join(row.get("drive", "").split())  # also replaces no-break spaces
        if any(cells[len(header) :]):
            raise InputError(
                f"{path} has more cells than columns for frame {frame}; quote a value that "
                "contains the delimiter"
            )
        if rows.setdefault(frame.lstrip("0"), row) != row:  # spreadsheets drop leading zeros
            raise InputError(f"{path} has two different rows for frame {frame}")
    for frame in frame_names:
        if not rows.get(frame.lstrip("0"), {}).get("drive"):
            raise InputError(f"{path} has no drive for frame {frame}")
    return {frame: rows[frame.lstrip("0")] for frame in frame_names}


def _read_table(path: Path) -> tuple[list[str], list[list[str]]]:
    """Return the header of drives.csv, and the rows after it, split at the header's delimiter."""
    text = read_text(path)
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        try:
            for row in rows:
                if {"frame", "drive"} <= set(header := list(map(_normalize_keyword, row))):
                    return header, list(rows)
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from None
    raise InputError(f"{path} needs a header with the columns frame and drive")


def _normalize_keyword(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower())
