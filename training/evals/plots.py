"""The evaluations' results as plots, with the models side by side."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import PercentFormatter

from heedful.training.evals import drawing
from heedful.training.evals.books import Books
from heedful.training.evals.loss import Loss
from heedful.training.evals.needle import Cell, Needle
from heedful.training.evals.tables import short


def needle_plot(results: Mapping[str, Needle]) -> Figure:
    """Accuracy by length in each setting, and under it each model's accuracy by length and depth."""
    settings = list(dict.fromkeys(cell.setting for result in results.values() for cell in result.cells))
    figure, (top, *rows) = drawing.panels([3.2, *[2.1] * len(results)], len(settings))
    styles = drawing.styles(results)
    for axes, setting in zip(top, settings, strict=True):
        for number, (name, result) in enumerate(results.items()):
            cells, aside = result.of(setting), 1.05 ** (number - (len(results) - 1) / 2)  # so that no bar hides another
            accuracy = np.array([cell.accuracy for cell in cells])
            bars = np.abs(np.array([cell.interval for cell in cells]).T - accuracy)
            axes.errorbar([cell.length * aside for cell in cells], accuracy, bars, elinewidth=0.8, **styles[name])
        axes.set_title(drawing.TITLES[setting])
        drawing.accuracy_axes(axes)
        drawing.length_axes(axes, (cell.length for result in results.values() for cell in result.cells))
    for row, (name, result) in zip(rows, results.items(), strict=True):
        images = [_depths(axes, result.of(setting), name) for axes, setting in zip(row, settings, strict=True)]
        figure.colorbar(images[-1], ax=row[-1], label="accuracy")
    drawing.legend(figure, styles)
    return figure


def _depths(axes: Axes, cells: list[Cell], name: str) -> AxesImage:
    shares = np.array([cell.by_depth for cell in cells]).T
    axes.grid(False)
    axes.set_title(drawing.label(name), fontsize=10)
    axes.set_xticks(range(len(cells)), [short(cell.length) for cell in cells])
    axes.set_yticks([0, len(shares) // 2, len(shares) - 1], ["first", "middle", "last"])
    return axes.imshow(shares, vmin=0, vmax=1, aspect="auto")


def books_plot(results: Mapping[str, Books]) -> Figure:
    figure, ([losses], [harms], [counts]) = drawing.panels([3, 3, 1.1], 1, sharex=True)
    styles = drawing.styles(results)
    for name, result in results.items():
        look, places, parts = styles[name], drawing.middles(result), result.stretches
        losses.plot(places, [part.whole for part in parts], **look)
        losses.plot(places, [part.rolling for part in parts], "--", color=look["color"], linewidth=1)
        harm, margin = np.array([(part.harm, part.margin) for part in parts], float).T
        harms.plot(places, harm, **look)
        margin[[part.books < 3 for part in parts]] = np.nan  # with two books it is wide enough to flatten the plot
        harms.fill_between(places, harm - margin, harm + margin, color=look["color"], alpha=0.15, linewidth=0)
    longest = max(results.values(), key=lambda result: max(result.lengths))
    drawing.count_books(counts, longest, "grey")
    losses.set(ylabel="nats per token", title="Loss with the whole prefix (solid) and a rolling window (dashed)")
    harms.set_title("Above zero, distant text hurts")
    drawing.harm_axes(harms)
    drawing.position_axes(counts, results.values())
    drawing.legend(figure, styles)
    return figure


def loss_plot(results: Mapping[str, Loss]) -> Figure:
    figure, [(bits, alive)] = drawing.panels([3.2], 2)
    styles = drawing.styles(results)
    for number, (name, result) in enumerate(results.items()):
        bars = bits.barh(number, result.bits_per_byte, 0.6, color=styles[name]["color"])
        bits.bar_label(bars, fmt="%.3f", label_type="center", color="white")
        alive.plot(result.alive_by_layer, **styles[name])
    bits.set(xlabel="bits per byte", yticks=[], ylim=(len(results) - 0.3, -0.7))
    alive.set(xlabel="layer", ylabel="keys alive at the end of a window", ylim=(-0.03, 1.03))
    alive.locator_params(axis="x", integer=True)
    alive.yaxis.set_major_formatter(PercentFormatter(1))
    drawing.legend(figure, styles)
    return figure
