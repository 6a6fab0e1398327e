"""An evaluation's raw and calibrated metrics, and their file, metrics.json."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from calib_perception.calibration.maps import MapProvenance
from calib_perception.errors import InputError
from calib_perception.evaluation.error_recall import ErrorRecall
from calib_perception.evaluation.estimates import (
    MetricEstimate,
    MetricEstimates,
    decode_metric_key,
    resample_drives,
)
from calib_perception.evaluation.figures import ClassMetrics, measure
from calib_perception.messages import topics
from calib_perception.metrics.labelled import LabelledFrames, match_detections
from calib_perception.metrics.matching import MatchRule
from calib_perception.settings.groups import NO_CALIBRATION
from calib_perception.tracking.association import TrackAssociations
from calib_perception.tracking.jitter import (
    MIN_STEPS,
    TrackAgreement,
    TrackJitter,
    compute_jitter_distances,
)
from calib_perception.utils.files import read_versioned_json, translate_field_errors, write_json

METRICS_FILE_NAME = "metrics.json"
TRAINING_DRIVES_KEY = "drives_that_the_model_was_trained_on"
_FITTED_DRIVES_KEY = "drives_that_the_map_was_fitted_on"
_RATIO_KEY, _STEPS_KEY = "variance_by_the_tracks_over_published", "steps_of_tracks"
_FORMAT, _VERSION = "calib_perception.metrics", 1
_SECTIONS = {"classes": "figures", "targets": "targets", "ranges": "ranges", "curves": "curves"}
"""The field of `ClassMetrics` that each section of the file holds."""
_MIN_OBJECTS_TO_EXPECT_MATCH = 20


@dataclass(frozen=True)
class Evaluation:
    """The content of metrics.json. `raw` and `published` are by class name."""

    metadata: dict[str, Any]
    raw: dict[str, ClassMetrics]
    published: dict[str, ClassMetrics]
    """With the calibration map applied; the same object as `raw` if there is none."""
    error_recall: ErrorRecall | None = None
    tracker: dict[str, MetricEstimates] = field(default_factory=dict)

    @classmethod
    def from_labels(
        cls,
        data: LabelledFrames,
        rule: MatchRule = MatchRule(),
        origin: MapProvenance | None = None,
    ) -> "Evaluation":
        """Evaluate against the labels. `origin` is that of the calibration map, if known."""
        table, label_count = data.detections, len(data.labels.classes)
        has_match = (match_detections(data, rule).matched_labels >= 0).any()
        if min(len(table), label_count) >= _MIN_OBJECTS_TO_EXPECT_MATCH and not has_match:
            raise InputError(f"none of the {data.describe_match_failure(rule)}")
        metadata = _collect_metadata(data, origin) | {
            "labels": label_count,
            "match_rule": str(rule),
            "interval_level": None if table.intervals is None else table.interval_level,
            "resampled": resample_drives(data.drives)[1],
        }
        raw = measure(data.remove_calibration(), rule)
        return cls(metadata, raw, measure(data, rule) if any(data.map_ids) else raw)

    @classmethod
    def from_tracks(
        cls, data: LabelledFrames, links: TrackAssociations, origin: MapProvenance | None
    ) -> "Evaluation":
        """Evaluate without labels, by the agreement of the covariances with the tracks' jitter."""
        if agreement := compute_agreement_metadata(data, links):
            return cls(_collect_metadata(data, origin) | agreement, {}, {})
        topic = topics.LIDAR_LABELS if data.detections.is_3d else topics.CAMERA_LABELS
        reason = (
            f"{links.consecutive_count} are consecutive, and give under {MIN_STEPS} track steps"
        )
        if not len(data.detections) or data.detections.covariances is None:
            reason = "none has a covariance; give a calibration map"
        raise InputError(
            f"the input has no labels on {topic}, and the tracks cannot replace them: of "
            f"the {len(data)} frames, with {len(data.detections)} detections, {reason}"
        )

    @property
    def remarks(self) -> list[str]:
        """The caveats that are needed to interpret the metrics."""
        metadata, remarks = self.metadata, []
        if count := metadata.get(TRAINING_DRIVES_KEY):
            remarks.append(
                f"The model was trained on {count} of these {metadata['drives']} drives, judging "
                "by their names and labels, so the metrics overstate its accuracy on others."
            )
        if count := metadata.get(_FITTED_DRIVES_KEY):
            remarks.append(
                f"The calibration map was fitted on {count} of these {metadata['drives']} drives, "
                "judging by their names, so the calibrated metrics are optimistic."
            )
        if caveat := metadata.get("map_caveat"):
            remarks.append(f"The calibration map: {caveat}")
        if _RATIO_KEY in metadata:
            remarks.append(str(TrackAgreement(metadata[_RATIO_KEY], metadata[_STEPS_KEY])))
        return remarks

    def save(self, path: Path, compared: "Evaluation | None" = None) -> None:
        """Write metrics.json to `path`, with `compared` nested in it if there is one."""
        document = {"format": _FORMAT, "version": _VERSION} | self._encode_document()
        write_json(path, document | ({"compared": compared._encode_document()} if compared else {}))

    @classmethod
    def load(cls, path: Path) -> "Evaluation":
        """Read a metrics.json, without the evaluation that it was compared with."""
        document = read_versioned_json(path, _FORMAT, _VERSION)
        reserved = {"format", "version", "raw", "compared", "corner_cases", "tracker", *_SECTIONS}
        with translate_field_errors(path):
            metadata = {key: value for key, value in document.items() if key not in reserved}
            recall = None
            if fields := document.get("corner_cases"):
                fields["rankings"] = _decode_estimates(fields["rankings"])
                recall = ErrorRecall(fields.pop("least_score"), **fields)
            raw, published = _decode_sections(document["raw"]), _decode_sections(document)
            tracker = _decode_estimates(document.get("tracker", {}))
            return cls(metadata, raw, published, recall, tracker)

    def _encode_document(self) -> dict[str, Any]:
        fields = asdict(self)
        document = self.metadata | _encode_sections(fields["published"])
        document["raw"] = _encode_sections(fields["raw"])
        if self.error_recall:
            recall = asdict(self.error_recall)
            document["corner_cases"] = {"least_score": recall.pop("min_score"), **recall}
        return document | {"tracker": fields["tracker"]}


def compute_agreement_metadata(data: LabelledFrames, links: TrackAssociations) -> dict[str, Any]:
    """Compare the covariances with the tracks' jitter. Too few track steps give an empty dict."""
    if not (
        agreement := TrackAgreement.from_distances(
            compute_jitter_distances(data.detections, TrackJitter.from_tracks(links))
        )
    ):
        return {}
    metadata = {_RATIO_KEY: round(agreement.variance_ratio, 3), _STEPS_KEY: agreement.step_count}
    return metadata | {"agrees_with_the_tracks": not agreement.problem}


def _collect_metadata(data: LabelledFrames, origin: MapProvenance | None) -> dict[str, Any]:
    return {
        "frames": len(data),
        "empty_frames": len(data) - len(np.union1d(data.frame_indices, data.labels.frame_indices)),
        "drives": len(np.unique(data.drives)),
        _FITTED_DRIVES_KEY: origin.count_fitted_drives(data.drives) if origin else None,
        "detections": len(data.detections),
        "model": data.detections.model_id,
        "map": ", ".join(sorted({map_id or NO_CALIBRATION for map_id in data.map_ids})),
        **({"map_caveat": origin.caveat} if origin and origin.caveat else {}),
    }


def _encode_sections(classes: dict[str, Any]) -> dict[str, Any]:
    return {key: {c: classes[c][name] for c in classes} for key, name in _SECTIONS.items()}


def _decode_sections(sections: dict[str, Any]) -> dict[str, ClassMetrics]:
    return {
        name: ClassMetrics(*(_decode_estimates(sections[key][name]) for key in _SECTIONS))
        for name in sections["classes"]
    }


def _decode_estimates(tree: Any) -> Any:
    if isinstance(tree, list):
        return list(map(_decode_estimates, tree))
    if not isinstance(tree, dict):
        return float(tree)
    if tree.keys() != MetricEstimate.__dataclass_fields__.keys():
        return {decode_metric_key(key): _decode_estimates(branch) for key, branch in tree.items()}
    low, high = map(float, tree["interval"] or (0, 0))
    interval = (low, high) if tree["interval"] else None
    return MetricEstimate(float(tree["value"]), int(tree["count"]), interval)
