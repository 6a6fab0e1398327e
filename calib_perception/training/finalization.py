"""Fit a new model's default calibration map, and write its model card."""

import logging
from dataclasses import replace

from calib_perception.calibration.fitting import MIN_MATCHES, FitOptions, fit_map
from calib_perception.calibration.fitting.unlabelled import fit_from_tracks
from calib_perception.calibration.map_file import save_map
from calib_perception.errors import InputError
from calib_perception.evaluation.estimates import MetricEstimates, get_metric_title
from calib_perception.evaluation.figures import measure
from calib_perception.ground_truth import BIASED_SELECTIONS, MODEL_LABELLED, describe_selection_bias
from calib_perception.lidar.model import LidarModel
from calib_perception.metrics.labelled import LabelledFrame, LabelledFrames
from calib_perception.pipeline import LidarPipeline
from calib_perception.settings.groups import NO_CALIBRATION, DetectorSettings
from calib_perception.tracking.association import TrackAssociations
from calib_perception.training.data import TrainingData

log = logging.getLogger(__name__)

_ClassMetrics = dict[str, MetricEstimates]


def finalize_model(
    model: LidarModel, data: TrainingData, settings: DetectorSettings
) -> _ClassMetrics:
    """Write the calibration map and card, and return each class's out-of-fold held-out metrics."""
    settings = replace(settings, model=str(model.directory), runtime="cpu")
    pipeline = LidarPipeline(replace(settings, calibration=NO_CALIBRATION))
    frames: list[LabelledFrame] = [
        (pipeline.process_scan(frame.cloud, frame.extrinsics).raw_detections, frame.ground_truth)
        for frame in data.held_out
    ]
    unbiased = [frame for frame in frames if frame[1].selection not in BIASED_SELECTIONS]
    metrics: _ClassMetrics = {}
    if len(unbiased) < 2 and any(labels.selection == MODEL_LABELLED for _, labels in frames):
        limits = [_calibrate_from_tracks(model, frames)]
    else:
        metrics, limits = _calibrate_from_labels(model, unbiased if len(unbiased) >= 2 else frames)
    _write_card(model, data, metrics, limits)
    return metrics


def _calibrate_from_tracks(model: LidarModel, frames: list[LabelledFrame]) -> str:
    """Save a calibration map if one can be fitted, and return the limitation for the card."""
    limit = "Its labels are another model's, so nothing has been measured."
    try:
        associations = TrackAssociations.from_frames([detections for detections, _ in frames])
        calibration_map = fit_from_tracks(LabelledFrames.of(frames), associations).map
        save_map(calibration_map, model.default_map_path)
        limit += f" Its scores are raw. Its calibration map: {calibration_map.provenance.caveat}"
    except InputError as error:
        limit += f" It has no calibration map, as {error}. Fit one with `calibrate`."
    log.warning("%s", limit)
    return limit


def _calibrate_from_labels(
    model: LidarModel, frames: list[LabelledFrame]
) -> tuple[_ClassMetrics, list[str]]:
    """Save a calibration map, and return the metrics and the limitations for the card."""
    fit = fit_map(LabelledFrames.of(frames), FitOptions(min_matches=0))
    save_map(fit.map, model.default_map_path)
    limits = ["The metrics and calibration map hold for the held-out frames' lidar and roads."]
    problems = []
    if bias := describe_selection_bias(labels for _, labels in frames):
        problems.append(f"is biased: of its frames, {bias}")
    if (match_count := sum(fit.map.provenance.match_counts)) < MIN_MATCHES:
        problems.append(f"has only {match_count} of the {MIN_MATCHES} true positives it needs")
    for problem in problems:
        limits.append(f"The calibration map {problem}. Fit another with `calibrate`.")
        log.warning("%s", limits[-1])
    return {name: result.figures for name, result in measure(fit.held_out).items()}, limits


def _write_card(
    model: LidarModel, data: TrainingData, metrics: _ClassMetrics, limits: list[str]
) -> None:
    manifest, drives = model.manifest, {frame.ground_truth.drive for frame in data.held_out}
    labels = ", ".join(f"{count} {name}" for name, count in data.label_counts.most_common())
    lines = [
        f"# Model {model.id}\n",
        f"A `{manifest.kind}` network for: {', '.join(model.classes)}.\n",
        "## Data and licence\n",
        f"{manifest.provenance}\n",
        f"It learned from {len(data.all_scenes)} real scans. Their labels: {labels or 'none'}.\n",
        f"Licence: {manifest.licence}\n",
        "## Figures\n",
        f"Held-out frames: {len(data.held_out)}. Drives: {len(drives)}.",
        "All are measured out of fold.\n",
        "| class | figure | value |\n|---|---|---|",
    ]
    for name, estimates in metrics.items():
        for key, metric in estimates.items():
            lines.append(f"| {name} | {get_metric_title(key)} | {metric.format_summary(key)} |")
    lines += ["\n## Limits\n", *(f"- {limit}" for limit in limits)]
    (model.directory / "card.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
