"""Self-contained HTML pages from Jinja2 templates, and their SVG charts from Matplotlib.

Both libraries are imported on first use, so that commands without a page do not load them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from calib_perception.evaluation.estimates import get_metric_title

if TYPE_CHECKING:
    from jinja2 import Environment
    from matplotlib.axes import Axes

_CHART_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, and takes the page's colour
    "svg.hashsalt": "calib_perception",  # deterministic element ids
    "text.usetex": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.titley": 1,  # skips the automatic layout of the (empty) title
    "axes.axisbelow": True,
}


class Color(Enum):
    """The chart colours, which are legible on light and dark pages."""

    GREY = "#888888"
    ORANGE = "#d1720a"
    BLUE = "#1f7fd6"
    PURPLE = "#b0479f"


@dataclass(frozen=True, eq=False)
class ChartSeries:
    """A named curve. With `intervals`, one for each point, it has markers and error bars."""

    name: str
    color: Color
    x: ArrayLike
    y: ArrayLike
    intervals: Sequence[tuple[float, float] | None] | None = None
    is_filled: bool = False


@dataclass(frozen=True)
class Chart:
    """A line chart with axes from 0. Only `title` may hold user text: Matplotlib never sees it."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[ChartSeries]
    x_max: float = 1
    y_max: float = 1
    has_diagonal: bool = False


def render_page(template_path: str, **context: object) -> str:
    """Render the template at `template_path`, relative to the package, with autoescaping."""
    return _create_environment().get_template(template_path).render(context)


@cache
def _create_environment() -> "Environment":
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    loader = FileSystemLoader(Path(__file__).parents[1])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters.update(metric_title=get_metric_title, render_charts=_render_charts)
    environment.policies["json.dumps_kwargs"] = {}  # keeps the order of keys
    return environment


def _render_charts(charts: Sequence[Chart], width_in: float = 2.3) -> list[tuple[Chart, str]]:
    """Pair each chart with its SVG element. They reuse one Axes, which is slow to create."""
    from matplotlib import rc_context
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    rendered = []
    with rc_context(_CHART_STYLE):
        canvas = FigureCanvasSVG(Figure((width_in, 2.2), frameon=False))
        axes_width_in = width_in - 0.65
        bounds = 0.5 / width_in, 0.19, axes_width_in / width_in, 0.77
        axes = canvas.figure.add_axes(bounds, frameon=False, autoscale_on=False)
        axes.grid(color=Color.GREY.value, alpha=0.25)
        axes.tick_params(bottom=False, left=False, length=0)
        axes.xaxis.set_label_coords(0.5, -0.13)
        axes.yaxis.set_label_coords(-0.35 / axes_width_in, 0.5)
        for chart in charts:
            _plot_chart(axes, chart)
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            canvas.print_svg(document := StringIO(), metadata=metadata)
            rendered.append((chart, "<svg" + document.getvalue().partition("<svg")[2]))
            for artist in (*axes.lines, *axes.collections):
                artist.remove()
    return rendered


def _plot_chart(axes: "Axes", chart: Chart) -> None:
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    for axis, limit in ((axes.xaxis, chart.x_max), (axes.yaxis, chart.y_max)):
        axis.set_ticks([0, limit / 2, limit], ["0", f"{limit / 2:.3g}", f"{limit:.3g}"])
    axes.axis((0, chart.x_max, 0, chart.y_max))
    if chart.has_diagonal:
        axes.plot([0, 1], [0, 1], "--", color=Color.GREY.value, linewidth=0.6)
    for series in chart.series:
        x, y, color = np.asarray(series.x), np.asarray(series.y), series.color.value
        if series.is_filled:
            axes.fill_between(x, y, step="pre", color=color, alpha=0.33, linewidth=0)
            continue
        marker = "." if series.intervals else None
        axes.plot(x, y, color=color, marker=marker, clip_on=False, gid="series")
        if series.intervals:
            low, high = np.transpose([bounds or (np.nan, np.nan) for bounds in series.intervals])
            axes.vlines(x, low, high, color, linewidth=0.6)
