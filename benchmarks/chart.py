"""The chart of the suite: how many times faster than each peer every row is, losses included."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.cells import Cell
from benchmarks.results import Results, Row
from benchmarks.targets import Ratio

_WIN, _LOSS, _INK = "#2a78b5", "#d9662b", "#333333"
_LABEL_ROOM = 3.5


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1 else 1 if ratio < 10 else 0}f}\N{MULTIPLICATION SIGN}"


def _absence(peer: Cell, ours: Cell) -> str:
    return "ours failed" if ours.failure else "peer failed" if peer.failure else "not measured"


def _panel(axes: Axes, peer: str, rows: Sequence[Row], ratios: Sequence[Ratio]) -> None:
    for y, ratio in enumerate(ratios):
        value = ratio.value
        if math.isnan(value):
            value, label = 1, _absence(ratio.over, ratio.under)
        else:
            axes.barh(y, value - 1, left=1, height=0.7, color=_WIN if value >= 1 else _LOSS)
            label = _times(value)
        offset, side = (3, "left") if value >= 1 else (-3, "right")
        axes.annotate(
            label, (value, y), (offset, 0), textcoords="offset points", ha=side, va="center"
        )
    measured = [(row, x.value) for row, x in zip(rows, ratios, strict=True) if x.value > 0]
    values, others = [x for _, x in measured], [x for row, x in measured if not row.is_lorenz96]
    mean = f"\ngeometric mean {_times(statistics.geometric_mean(values))}" if values else ""
    if 0 < len(others) < len(values):
        mean += f", {_times(statistics.geometric_mean(others))} without Lorenz-96"
    axes.set_title(f"against {peer}{mean}", fontsize=10)
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def draw(results: Results, path: Path) -> None:
    rows = list(results.rows())
    panels = {
        "jax.jit, on all cores": [Ratio(row.jax, row.ours) for row in rows],
        "Enzyme's LLVM engine, on one core": [Ratio(row.enzyme, row.ours_alone) for row in rows],
    }
    values = [1, *(x.value for each in panels.values() for x in each if not math.isnan(x.value))]
    with matplotlib.rc_context({"font.size": 9, "text.color": _INK, "svg.hashsalt": "enzyme"}):
        figure = Figure(figsize=(9, 1.7 + 0.22 * len(rows)), layout="constrained")
        both = figure.subplots(1, 2, sharex=True, sharey=True)
        for axes, (peer, ratios) in zip(both, panels.items(), strict=True):
            _panel(axes, peer, rows, ratios)
        both[0].set_xscale("log")
        both[0].set_xlim(min(values) / _LABEL_ROOM, max(values) * _LABEL_ROOM)
        both[0].xaxis.set_major_formatter("{x:g}")
        both[0].minorticks_off()
        both[0].set_yticks(range(len(rows)), [f"{row.case}, {row.size}" for row in rows])
        both[0].set_ylim(len(rows) - 0.4, -0.6)
        figure.suptitle("Speed of enzyme-mlir's derivatives", fontsize=12, fontweight="bold")
        machine = f"{results.machine['processor']}, {results.machine['cores']} cores, f64"
        caption = f"The peer's time over ours, on a log scale: below 1, the peer wins. {machine}."
        figure.supxlabel(caption, fontsize=9)
        figure.savefig(path, dpi=150, metadata={"Date": None})
