"""What the evaluations' plots and the study's have in common."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MultipleLocator

from heedful.model.checkpoint import replace_file
from heedful.training.evals.books import Books
from heedful.training.evals.facts import CHOICES
from heedful.training.evals.tables import short

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
MARKERS = "osD^v"
TITLES = {"filler": "repeated filler", "natural": "natural text", "distractors": "natural text, three distractors"}

Style = dict[str, Any]


def style(colour: int, marker: int) -> Style:
    return {"color": COLOURS[colour % len(COLOURS)], "marker": MARKERS[marker % len(MARKERS)], "markersize": 4}


def styles(names: Iterable[str]) -> dict[str, Style]:
    return {name: style(number, number) for number, name in enumerate(names)}


def panels(heights: Sequence[float], columns: int, **shared: Any) -> tuple[Figure, list[list[Axes]]]:
    """A figure with a row of panels for each height, in inches."""
    figure = Figure((max(7.0, 3.9 * columns), sum(heights) + 0.6), dpi=110, layout="constrained")
    grid = figure.subplots(len(heights), columns, squeeze=False, height_ratios=heights, **shared)
    for axes in grid.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid.tolist()


def legend(figure: Figure, styles: dict[str, Style]) -> None:
    lines, labels = [Line2D([], [], **look) for look in styles.values()], [label(name) for name in styles]
    columns = max(1, int(figure.get_figwidth() / (0.7 + 0.075 * max(map(len, labels)))))
    figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def label(name: str) -> str:
    """A model's name as plain text, and as the end of it if it is long."""
    return (name if len(name) <= 40 else f"…{name[-39:]}").replace("$", r"\$")


def accuracy_axes(axes: Axes) -> None:
    axes.set(ylim=(-0.03, 1.03), ylabel="accuracy (dotted: chance)")
    axes.axhline(1 / CHOICES, color="grey", linestyle=":")


def length_axes(axes: Axes, lengths: Iterable[int]) -> None:
    ticks = sorted(set(lengths))
    axes.set(xscale="log", xlabel="length")
    axes.set_xticks(ticks, [short(length) for length in ticks])
    axes.minorticks_off()


def position_axes(axes: Axes, results: Iterable[Books]) -> None:
    longest = max(max(result.lengths) for result in results)
    axes.set(xlim=(0, longest), xlabel="position in the book")
    axes.xaxis.set_major_locator(MultipleLocator(2 ** max(0, longest.bit_length() - 3)))
    axes.xaxis.set_major_formatter(lambda position, _: short(position))


def middles(result: Books) -> list[float]:
    return [(part.start + part.stop) / 2 for part in result.stretches]


def harm_axes(axes: Axes) -> None:
    axes.axhline(0, color="grey", linestyle=":")
    axes.set_ylabel("whole prefix − rolling window, nats")


def count_books(axes: Axes, result: Books, colour: str) -> None:
    edges = [0, *(part.stop for part in result.stretches)]
    axes.stairs([part.books for part in result.stretches], edges, baseline=None, color=colour, linewidth=1.5)
    axes.set_ylabel("books")
    axes.set_ylim(0, 1.15 * len(result.lengths))
    axes.locator_params(axis="y", integer=True, nbins=3)


def save(figure: Figure, path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    replace_file(path, picture.getvalue())
