"""Print tables of metrics to the terminal."""

from collections.abc import Mapping

from calib_perception.evaluation.estimates import MetricEstimate, MetricEstimates, get_metric_title


def print_metrics_by_class(runs: Mapping[str, Mapping[str, MetricEstimates]]) -> None:
    """Print metrics by run and class name, with a column for each run."""
    rows = [["", "", *runs]]
    for class_name in dict.fromkeys(name for run in runs.values() for name in run):
        by_run = [run.get(class_name, {}) for run in runs.values()]
        for index, key in enumerate(dict.fromkeys(k for metrics in by_run[::-1] for k in metrics)):
            cells = (
                metrics[key].format_summary(key) if key in metrics else "" for metrics in by_run
            )
            rows.append(["" if index else class_name, get_metric_title(key), *cells])
    print_table(rows)


def print_metric_rows(rows: Mapping[str, MetricEstimates], detailed_key: str | None = None) -> None:
    """Print named rows of metric values. That of `detailed_key` has its interval and count."""

    def format_cell(estimate: MetricEstimate, key: str) -> str:
        return estimate.format_summary(key) if key == detailed_key else estimate.format_value(key)

    keys = dict.fromkeys(key for row in rows.values() for key in row)
    table = [["", *map(get_metric_title, keys)]]
    for name, row in rows.items():
        table.append([name, *(format_cell(row[key], key) if key in row else "" for key in keys)])
    print_table(table)


def print_number_rows(title: str, rows: Mapping[str, Mapping[str, float]]) -> None:
    """Print named rows of numbers, with a column for each key."""

    def format_cell(value: float) -> str:
        return f"{value:.3f}" if 0 < abs(value) < 1 else f"{value:.1f}".removesuffix(".0")

    keys = dict.fromkeys(key for row in rows.values() for key in row)
    table = [[title, *keys]]
    for name, row in rows.items():
        table.append([name, *(format_cell(row[key]) if key in row else "" for key in keys)])
    print_table(table)


def print_table(rows: list[list[str]]) -> None:
    """Print `rows` in left-aligned columns, followed by an empty line."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(*("   ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows), "", sep="\n")
