"""Draws curves with matplotlib.

It does not use pyplot, so it needs no display and leaves a notebook's figures alone.
"""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ppo_jax.config.values import shorten
from ppo_jax.loggers.curves import Group
from ppo_jax.utils.units import format_count

_STYLE: Any = {
    "text.parse_math": False,  # names are the user's, and `$` is just a dollar
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",  # text stays text
}
_DOT: dict[str, Any] = {"linestyle": "none", "marker": "o", "markersize": 4.5, "markeredgecolor": "white"}
_STAR: dict[str, Any] = {"linestyle": "none", "marker": "*", "markersize": 14, "markeredgecolor": "black"}
_RESTART: dict[str, Any] = {"linestyle": ":", "linewidth": 1}
_LESSON: dict[str, Any] = {"linestyle": "--", "linewidth": 1}
_LESSON_NAME: dict[str, Any] = {"fontsize": 8, "rotation": 90, "va": "center", "ha": "right"}
_GREY = "0.45"


def picture(groups: Sequence[Group], metric: str, by_time: bool, kind: str) -> bytes:
    """Returns the plot as the contents of a file, whose `kind` is `png` or `svg`."""
    content = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure(groups, metric, by_time).savefig(content, format=kind, dpi=150)
    return content.getvalue()


def figure(groups: Sequence[Group], metric: str, by_time: bool) -> Figure:
    """Draws a line for each group, and marks evaluations, restarts, lessons and the best checkpoint."""
    fig = Figure(figsize=(9, 4.8 + 0.22 * len(groups)), layout="constrained")
    axes = fig.subplots()
    unit, unit_name = _time_unit(groups) if by_time else (1, "")
    lines: list[tuple[Artist, str]] = []
    for index, group in enumerate(groups):
        style = {"color": f"C{index % 10}", "linestyle": ["-", "--", "-."][index // 10 % 3]}
        _draw_lines(axes, group, unit, style)
        _draw_marks(axes, group, unit, style["color"])
        seeds = f" (mean of {len(group.curves)} seeds)" if len(group.curves) > 1 else ""
        lines.append((Line2D([], [], **style), shorten(group.label, 70) + seeds))  # type: ignore[arg-type]

    axes.set_xlabel(f"training time ({unit_name})" if by_time else "env steps")
    axes.set_ylabel(shorten(metric))
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    if not by_time:
        axes.xaxis.set_major_formatter(lambda value, _: format_count(value))
    _add_legend(fig, lines, "outside upper left", columns=1)
    _add_legend(fig, _marker_legend(groups), "outside lower center", columns=5)
    return fig


def _time_unit(groups: Sequence[Group]) -> tuple[int, str]:
    """Returns the length in seconds, and the name, of the unit that suits the longest run."""
    longest = max(curve.training[:, 0].max(initial=0) for group in groups for curve in group.curves)
    return (3600, "hours") if longest > 7200 else (60, "minutes") if longest > 300 else (1, "seconds")


def _draw_lines(axes: Axes, group: Group, unit: int, style: dict[str, Any]) -> None:
    x, mean, low, high = group.band().T
    axes.plot(x / unit, mean, linewidth=1.5, marker="_" if len(x) == 1 else "", gid="curve", **style)
    if len(group.curves) > 1:
        axes.fill_between(x / unit, low, high, color=style["color"], alpha=0.18, linewidth=0, gid="band")
        for curve in group.curves:  # a seed that has gone further than the others goes on alone
            rest = curve.training[curve.training[:, 0] >= x.max(initial=0)]
            axes.plot(rest[:, 0] / unit, rest[:, 1], linewidth=0.7, alpha=0.7, gid="rest", **style)


def _draw_marks(axes: Axes, group: Group, unit: int, color: str) -> None:
    for curve in group.curves:
        x, value = curve.evaluations.T
        axes.plot(x / unit, value, color=color, markeredgewidth=0.5, zorder=3, gid="evaluations", **_DOT)
        for restart in np.unique(curve.restarts):
            axes.axvline(restart / unit, color=color, alpha=0.7, zorder=1, gid="restart", **_RESTART)
        for index, (position, name) in enumerate(curve.lessons):
            axes.axvline(position / unit, color=color, alpha=0.5, zorder=1, gid="lesson", **_LESSON)
            if len(group.curves) == 1:
                height = 0.2 + 0.2 * (index % 4)
                placement: dict[str, Any] = _LESSON_NAME | {"transform": axes.get_xaxis_transform()}
                axes.text(position / unit, height, shorten(name, 30), color=color, **placement)
        if curve.best:
            position, score = curve.best
            axes.plot(position / unit, score, color=color, markeredgewidth=0.7, zorder=4, gid="best", **_STAR)


def _marker_legend(groups: Sequence[Group]) -> list[tuple[Artist, str]]:
    """Returns a legend entry for each kind of mark that appears."""
    curves = [curve for group in groups for curve in group.curves]
    entries = [
        (len(curves) > len(groups), Patch(color=_GREY, alpha=0.25, linewidth=0), "lowest to highest seed"),
        (any(len(c.evaluations) for c in curves), Line2D([], [], color=_GREY, **_DOT), "evaluation"),
        (any(c.best for c in curves), Line2D([], [], color=_GREY, **_STAR), "best checkpoint"),
        (any(c.restarts for c in curves), Line2D([], [], color=_GREY, **_RESTART), "restart"),
        (any(c.lessons for c in curves), Line2D([], [], color=_GREY, **_LESSON), "new lesson"),
    ]
    return [(handle, label) for appears, handle, label in entries if appears]


def _add_legend(fig: Figure, entries: Sequence[tuple[Artist, str]], location: Any, columns: int) -> None:
    if entries:
        handles = [handle for handle, _ in entries]
        legend = fig.legend(handles, ["label"] * len(entries), loc=location, ncols=columns, frameon=False)
        # Set afterwards, since matplotlib leaves out a label that starts with an underscore.
        for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
            text.set_text(label)
