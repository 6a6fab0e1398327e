"""The HTML report of `evaluate`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from calib_perception.evaluation import error_recall
from calib_perception.evaluation.error_recall import ErrorRecall
from calib_perception.evaluation.estimates import AveragePrecisionKey, MetricEstimates
from calib_perception.evaluation.figures import ClassMetrics
from calib_perception.evaluation.frame_drawing import MIN_DRAWN_SCORE, CaptionedFrame
from calib_perception.evaluation.rendering import Chart, ChartSeries, Color, render_page
from calib_perception.evaluation.results import Evaluation
from calib_perception.metrics.gaussians import QUANTILE_LEVELS
from calib_perception.metrics.scores import RECALLS

RANKING_TITLES = {
    error_recall.SEVERITY: "severity",
    error_recall.REFITTED: "severity, refitted out of fold",
    error_recall.RANDOM: "baseline: random",
    error_recall.DETECTION_COUNT: "baseline: most detections",
    error_recall.SCORE_VARIANCE: "baseline: sum of p(1-p)",
    error_recall.ORACLE: "the best possible",
}
_RANKING_COLORS = {
    error_recall.ORACLE: Color.GREY,
    error_recall.DETECTION_COUNT: Color.ORANGE,
    error_recall.SCORE_VARIANCE: Color.PURPLE,
    error_recall.SEVERITY: Color.BLUE,
}
_MAX_SUMMARY_CLASSES = 10
_SUMMARY_KEYS = ("score_ece", "ellipse_90_coverage", "quantile_ece", "nats_over_constant")
_TARGET_KEYS = ("quantile_ece", "interval_coverage", "sigma", "bias")
_NO_METRICS = ClassMetrics({}, {}, {}, {})


@dataclass(frozen=True)
class NamedRun:
    """One of the runs that a report shows side by side."""

    name: str
    color: Color
    run: dict[str, ClassMetrics]


@dataclass(frozen=True)
class MetricTable:
    """A table with a column for each metric key. A row holds the metrics of each run."""

    metric_keys: list[str]
    rows: dict[str, list[MetricEstimates]]


def render_evaluation_report(
    evaluation: Evaluation, frames: Sequence[CaptionedFrame], compared: Evaluation | None = None
) -> str:
    """Render `evaluation` as a self-contained page, beside `compared` if there is one."""
    runs = list_named_runs(evaluation, compared)
    class_names = _sort_classes(runs) if evaluation.raw else []
    return render_page(
        "evaluation/report.html.jinja",
        runs=runs,
        summary=build_summary_table(runs),
        remarks=evaluation.remarks,
        metadata=evaluation.metadata,
        compared_metadata=[compared.metadata] if compared else [],
        class_sections=[_build_class_section(name, runs) for name in class_names],
        tracker=evaluation.tracker,
        frames=frames,
        min_drawn_score=MIN_DRAWN_SCORE,
        **(_build_error_recall_section(evaluation.error_recall) if evaluation.error_recall else {}),
    )


def list_named_runs(evaluation: Evaluation, compared: Evaluation | None = None) -> list[NamedRun]:
    """List the raw run, then the calibrated and the compared run where they exist."""
    runs = [NamedRun("raw", Color.ORANGE, evaluation.raw)]
    if evaluation.published is not evaluation.raw:
        runs.append(NamedRun("calibrated", Color.BLUE, evaluation.published))
    return [*runs, NamedRun("compared", Color.PURPLE, compared.published)] if compared else runs


def format_error_counts(recall: ErrorRecall) -> str:
    """Format the number of detection errors of each type."""
    counts = (f"{count} {name.replace('_', ' ')}" for name, count in recall.errors.items())
    return f"At scores of {recall.min_score:g} and more: {', '.join(counts)}"


def build_summary_table(runs: list[NamedRun]) -> MetricTable:
    """Tabulate the main metrics of the most frequent classes."""
    classes = _sort_classes(runs)[:_MAX_SUMMARY_CLASSES]
    rows = [{name: named.run.get(name, _NO_METRICS).figures for name in classes} for named in runs]
    return _build_table(rows, _SUMMARY_KEYS)


def _sort_classes(runs: list[NamedRun]) -> list[str]:
    """Return the classes that have metrics, by descending sample count."""
    counts: dict[str, int] = {}
    for named in runs:
        for class_name, metrics in named.run.items():
            if estimates := metrics.figures.values():
                counts.setdefault(class_name, max(estimate.count for estimate in estimates))
    return sorted(counts, key=lambda class_name: -counts[class_name])


def _build_table(rows_by_run: list[dict[str, MetricEstimates]], keys: Sequence[str]) -> MetricTable:
    """Tabulate the first AP, and those of `keys` that were measured."""
    rows = {label: [run.get(label, {}) for run in rows_by_run] for r in rows_by_run for label in r}
    measured = [key for row in rows.values() for metrics in row for key in metrics]
    ap_keys = [key for key in measured if isinstance(key, AveragePrecisionKey)]
    return MetricTable([*ap_keys[:1], *(key for key in keys if key in measured)], rows)


def _build_class_section(class_name: str, runs: list[NamedRun]) -> dict[str, object]:
    by_run = [named.run.get(class_name, _NO_METRICS) for named in runs]
    return {
        "class_name": class_name,
        "charts": list(_build_class_charts(runs, by_run)),
        "metric_keys": dict.fromkeys(key for metrics in by_run[::-1] for key in metrics.figures),
        "metrics_by_run": [metrics.figures for metrics in by_run],
        "breakdowns": {
            "By range": _build_table([metrics.ranges for metrics in by_run], _SUMMARY_KEYS),
            "By box parameter": _build_table([metrics.targets for metrics in by_run], _TARGET_KEYS),
        },
    }


def _build_class_charts(runs: list[NamedRun], by_run: list[ClassMetrics]) -> Iterator[Chart]:
    precision, reliability = [], []
    quantiles: dict[str, list[ChartSeries]] = defaultdict(list)
    for named, metrics in zip(runs, by_run, strict=True):
        name, color = named.name, named.color
        if curve := metrics.curves.get("precision"):
            precision.append(ChartSeries(name, color, RECALLS, curve))
        if curve := metrics.curves.get("reliability"):
            observed = [estimate.value for estimate in curve["observed"]]
            intervals = [estimate.interval for estimate in curve["observed"]]
            reliability.append(ChartSeries(name, color, curve["stated"], observed, intervals))
        for target, curve in metrics.curves.get("quantiles", {}).items():
            quantiles[target].append(ChartSeries(name, color, QUANTILE_LEVELS, curve))
    if precision:
        yield Chart("Precision by recall", "recall", "precision", precision)
    if reliability:
        title = "Reliability of the score"
        yield Chart(title, "score", "fraction of true positives", reliability, has_diagonal=True)
    for target, series in quantiles.items():
        yield Chart(f"Quantiles of {target}", "predicted", "observed", series, has_diagonal=True)


def _build_error_recall_section(recall: ErrorRecall) -> dict[str, object]:
    series = [
        ChartSeries(RANKING_TITLES[name], color, error_recall.CURVE_FRACTIONS, recall.curves[name])
        for name, color in _RANKING_COLORS.items()
        if name in recall.curves
    ]
    return {
        "error_counts": format_error_counts(recall),
        "rankings": recall.rankings,
        "ranking_titles": RANKING_TITLES,
        "weights": recall.refitted_weights,
        "recall_chart": Chart("Errors caught", "frames kept", "errors", series, has_diagonal=True),
    }
