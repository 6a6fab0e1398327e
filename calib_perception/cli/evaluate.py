"""`calib-perception evaluate`: measure accuracy and calibration, and write a report."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from calib_perception.calibration.fitting import calibrate_frames
from calib_perception.cli import options
from calib_perception.cli.job_runner import JobRunner
from calib_perception.cli.tables import print_metric_rows, print_metrics_by_class
from calib_perception.evaluation.error_recall import ErrorRecall, compute_criterion_scores
from calib_perception.evaluation.frame_drawing import CaptionedFrame, draw_examples
from calib_perception.evaluation.report import (
    RANKING_TITLES,
    format_error_counts,
    list_named_runs,
    render_evaluation_report,
)
from calib_perception.evaluation.results import (
    METRICS_FILE_NAME,
    TRAINING_DRIVES_KEY,
    Evaluation,
    compute_agreement_metadata,
)
from calib_perception.evaluation.tracker_metrics import compute_tracker_metrics, link_frames
from calib_perception.evaluation.training_record import TrainingRecord
from calib_perception.ground_truth import describe_selection_bias
from calib_perception.lidar.model import LidarModel
from calib_perception.metrics.labelled import LabelledFrames
from calib_perception.metrics.matching import MatchRule
from calib_perception.offline.inputs import list_label_topics
from calib_perception.settings.groups import NO_CALIBRATION, Settings
from calib_perception.settings.sensors import INPUT_TOPICS, LIDAR, resolve_sensors
from calib_perception.utils.files import require_new_path, write_atomically
from calib_perception.utils.resources import SHIPPED_LIDAR_MODEL

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    """Write metrics.json and report.html, and print the metrics."""
    require_new_path(arguments.output)
    baseline = arguments.compare and _load_baseline(arguments.compare, arguments)
    jobs = JobRunner(arguments, options.load_settings(arguments), arguments.inputs)
    evaluation, examples = _evaluate_inputs(arguments, jobs)
    if jobs.failures:
        evaluation.metadata["inputs_left_out"] = ", ".join(map(str, jobs.failures))
    for key in ("frames", "labels", "match_rule") if baseline else ():
        if (value := evaluation.metadata.get(key)) != baseline.metadata.get(key):
            log.warning("the runs differ in %s: %s and %s", key, value, baseline.metadata.get(key))
    report = render_evaluation_report(evaluation, list(examples), baseline)
    with write_atomically(arguments.output) as directory:
        evaluation.save(directory / METRICS_FILE_NAME, baseline)
        (directory / "report.html").write_text(report, encoding="utf-8")
    if evaluation.raw:
        runs = list_named_runs(evaluation, baseline)
        print_metrics_by_class({r.name: {k: v.figures for k, v in r.run.items()} for r in runs})
    if recall := evaluation.error_recall:
        print(format_error_counts(recall))
        print_metric_rows({RANKING_TITLES.get(k, k): row for k, row in recall.rankings.items()})
    if evaluation.tracker:
        print("A reference Kalman filter, with")
        print_metric_rows(evaluation.tracker)
    print(*evaluation.remarks, f"report: {arguments.output / 'report.html'}", sep="\n")
    jobs.finish_run()


def _load_baseline(path: Path, arguments: Namespace) -> Evaluation:
    """Load an earlier evaluation, or evaluate an input without rerunning its recorded objects."""
    if (path / METRICS_FILE_NAME).exists() or path.name == METRICS_FILE_NAME:
        return Evaluation.load(path if path.is_file() else path / METRICS_FILE_NAME)
    jobs = JobRunner(arguments, options.load_settings(arguments), [path])
    return _evaluate_inputs(arguments, jobs, reruns_model=False)[0]


def _evaluate_inputs(
    arguments: Namespace, jobs: JobRunner, reruns_model: bool = True
) -> tuple[Evaluation, Iterator[CaptionedFrame]]:
    """Evaluate with the named calibration map, or else as the detections are published."""
    settings, monitor = jobs.settings, jobs.settings.corner_case_monitor
    map_setting = settings.calibrator.calibration
    external_map = options.load_optional_map(map_setting) if arguments.detections else None
    is_labelled = any(map(list_label_topics, jobs.iter_recordings()))
    reader = options.build_frame_reader(
        arguments, settings, jobs.iter_recordings(), external_map, is_labelled, reruns_model
    )
    frames = (collection := jobs.read_frames(reader)).frames
    data, labels = LabelledFrames.of(frames), [frame_labels for _, frame_labels in frames]
    active_map, node = options.get_active_map(
        arguments, settings, reader, collection, data.detections.is_3d
    )
    if active_map:
        data = calibrate_frames(data, active_map, node.interval_level)
    elif node.calibration == NO_CALIBRATION:
        data = data.remove_calibration()
    origin = active_map.provenance if active_map else None
    rule = options.build_match_rule(arguments, origin.match_rule if origin else MatchRule())
    tracks = link_frames([detections for detections, _ in frames], collection.sources)
    if not is_labelled:
        return Evaluation.from_tracks(data, tracks, origin), draw_examples(data, collection.sources)
    if bias := describe_selection_bias(labels):
        log.warning("the metrics are not those of a fair sample: of the frames, %s", bias)
    evaluation = Evaluation.from_labels(data, rule, origin)
    criterion_scores = compute_criterion_scores(data, collection.sources, monitor)
    recall = ErrorRecall.from_criterion_scores(
        data, criterion_scores, rule, node.score_threshold, monitor
    )
    evaluation = replace(
        evaluation, error_recall=recall, tracker=compute_tracker_metrics(data, tracks, rule)
    )
    evaluation.metadata["labelled_frames_with_no_message"] = collection.unpaired_count
    record = _find_training_record(data.detections.model_id, settings)
    evaluation.metadata[TRAINING_DRIVES_KEY] = record and record.count_drives(labels)
    evaluation.metadata.update(compute_agreement_metadata(data, tracks))
    return evaluation, draw_examples(data, collection.sources)


def _find_training_record(model_id: str, settings: Settings) -> TrainingRecord | None:
    """Return the record of the configured or shipped lidar model with `model_id`, if any."""
    paths = [s.detector.model for s in resolve_sensors(settings, INPUT_TOPICS) if s.type == LIDAR]
    for directory in (*(Path(path).expanduser() for path in paths if path), SHIPPED_LIDAR_MODEL):
        if (record := TrainingRecord.load(directory)) and LidarModel.load(directory).id == model_id:
            return record
    return None
