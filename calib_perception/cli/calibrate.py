"""`calib-perception calibrate`: fit a calibration map on labels or on tracks."""

from argparse import Namespace
from dataclasses import replace

from calib_perception.calibration.fitting import CalibrationFit, FitOptions, fit_map
from calib_perception.calibration.fitting.cross_validation import AUTO, RAW
from calib_perception.calibration.fitting.unlabelled import TrackFit, fit_from_tracks
from calib_perception.calibration.map_file import load_map, round_trip_map, save_map
from calib_perception.calibration.maps import CalibrationMap
from calib_perception.cli import options
from calib_perception.cli.job_runner import JobRunner
from calib_perception.cli.tables import print_metrics_by_class
from calib_perception.errors import InputError
from calib_perception.evaluation.figures import measure_calibration
from calib_perception.evaluation.frames import FrameReader
from calib_perception.evaluation.tracker_metrics import link_frames
from calib_perception.ground_truth import BIASED_SELECTIONS, describe_selection_bias
from calib_perception.messages import topics
from calib_perception.metrics.labelled import LabelledFrame, LabelledFrames
from calib_perception.settings.groups import NO_CALIBRATION
from calib_perception.utils.files import require_new_path
from calib_perception.utils.resources import SHIPPED_CAMERA_CALIBRATION, SHIPPED_LIDAR_MODEL


def run(arguments: Namespace) -> None:
    """Fit and write a calibration map, and print its cross-validation results."""
    require_new_path(arguments.output)
    jobs = JobRunner(arguments, options.load_settings(arguments), arguments.inputs)
    is_labelled = not arguments.no_labels
    reader = options.build_frame_reader(arguments, jobs.settings, is_labelled=is_labelled)
    (_calibrate_on_labels if is_labelled else _calibrate_on_tracks)(arguments, jobs, reader)
    jobs.finish_run()


def _calibrate_on_labels(arguments: Namespace, jobs: JobRunner, reader: FrameReader) -> None:
    rule = options.build_match_rule(arguments)
    fit_options = FitOptions(rule, arguments.scores, arguments.boxes, arguments.move_boxes)
    fit = fit_map(LabelledFrames.of(_exclude_biased(jobs.read_frames(reader).frames)), fit_options)
    summary, origin = _write_map(fit.map, arguments, reader), fit.map.provenance
    _print_trials(fit)
    runs = {}
    for title, data in {"raw": fit.raw, "calibrated, out of fold": fit.held_out}.items():
        metrics = measure_calibration(data, rule)
        runs[title] = {name: metrics[name] for name in metrics if name in origin.classes}
    print_metrics_by_class(runs)
    for part, trial in fit.comparisons.items():
        if not trial.is_better_than_raw:
            suffix = ", which are kept" if trial.best_method == RAW else ""
            print(f"For the {part}, the fit is no better than the raw values{suffix}.")
    counts = f"frames {origin.frame_count}, drives {origin.drive_count}"
    print(f"{summary}; {counts}, matches {sum(origin.match_counts)} at {rule}")


def _calibrate_on_tracks(arguments: Namespace, jobs: JobRunner, reader: FrameReader) -> None:
    if arguments.scores != AUTO or arguments.move_boxes or arguments.iou or arguments.distance:
        raise InputError("--scores, --move-boxes, --iou and --distance need labels")
    frames = (collection := jobs.read_frames(reader)).frames
    data = LabelledFrames.of(frames)
    # Tracks cannot calibrate scores, so the new map keeps the scores of the map in use.
    base_map, node = options.get_active_map(
        arguments, jobs.settings, reader, collection, data.detections.is_3d
    )
    if not base_map and node.calibration != NO_CALIBRATION and any(data.map_ids):
        base_map = _load_shipped_map(data.detections.model_id, data.detections.map_id)
    tracks = link_frames(
        [detections.remove_calibration() for detections, _ in frames], collection.sources
    )
    fit = fit_from_tracks(data.remove_calibration(), tracks, base_map, arguments.boxes)
    summary, origin = _write_map(fit.map, arguments, reader), fit.map.provenance
    _print_trials(fit)
    for name, factor in fit.inflations.items():
        print(f"{name}: the centre's variance is estimated as {factor:.1f} times its jitter's")
    print(origin.caveat)
    print(
        f"{summary}; frames {len(data)}, tracks {fit.track_count}, steps {sum(origin.match_counts)}"
    )


def _load_shipped_map(model_id: str, recorded_map_id: str | None) -> CalibrationMap:
    for path in (SHIPPED_LIDAR_MODEL / "calibration.json", SHIPPED_CAMERA_CALIBRATION):
        if (calibration_map := load_map(path)).provenance.model_id == model_id:
            return calibration_map
    raise InputError(
        f"the objects were published with the calibration map {recorded_map_id}. To keep its "
        "scores, pass its file to --calibration; for raw scores, pass none"
    )


def _exclude_biased(frames: list[LabelledFrame]) -> list[LabelledFrame]:
    unbiased = [frame for frame in frames if frame[1].selection not in BIASED_SELECTIONS]
    if bias := describe_selection_bias(labels for _, labels in frames):
        if not unbiased:
            raise InputError(f"no frame is left for calibration: {bias}. Use review --sample")
        print(f"Of the {len(frames)} frames, {bias}. They would bias the map, and are left out.")
    return unbiased


def _write_map(calibration_map: CalibrationMap, arguments: Namespace, reader: FrameReader) -> str:
    """Write the map with its topic and class map, and return the start of the summary line."""
    topic = arguments.detections and topics.to_absolute_name(arguments.detections)
    origin = replace(calibration_map.provenance, class_map=reader.class_name_map, topic=topic)
    calibration_map = round_trip_map(replace(calibration_map, provenance=origin))
    save_map(calibration_map, arguments.output)
    return f"{arguments.output}: map {calibration_map.id} for {origin.model_id}"


def _print_trials(fit: CalibrationFit | TrackFit) -> None:
    print(f"Loss in nats per object, over {fit.folds.description}; * is chosen.")
    for part, trial in fit.comparisons.items():
        best_method = trial.best_method
        for index, (method, losses) in enumerate(trial.losses.items()):
            marker = "*" if method == best_method else ""
            print(f"{'' if index else part:14}{marker:2}{method:40}{losses.mean():8.3f}")
    print()
