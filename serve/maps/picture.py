"""A map as a PNG: a panel for each layer and head, and one colour bar.

The layout is worked out here, in inches, so that each panel is drawn once and as a piece of work of its own.
"""

import io
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis, YAxis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, LinearSegmentedColormap, LogNorm, Normalize, SymLogNorm, TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator
from PIL import Image

from heedful.kernels.maps.trace import Work
from heedful.model.bags.classifier import BagClassifier
from heedful.model.lm import LanguageModel
from heedful.model.translation.base import Translator
from heedful.serve.maps.labels import FONT, label

if TYPE_CHECKING:
    from heedful.serve.maps.result import AttentionMap

DPI = 200
TEXT: dict[str, Any] = {"family": FONT, "parse_math": False, "usetex": False}  # so that $x$ stays text
TITLE, GAP, NAME, BAR = 0.32, 0.16, 0.42, 1.15  # inches above a panel, between two, for an axis's name and for the bar
SMALLEST, LARGEST = 0.095, 0.3  # inches for a cell with a label
FADED = LinearSegmentedColormap.from_list("faded", ["white", *colormaps["magma_r"](np.linspace(0.08, 1, 12))])
FUTURE = 226, 226, 226, 255
LONG = 100  # keys, beyond which weights are so small that a linear scale would look blank
AXES = {LanguageModel.kind: ("query", "key"), Translator.kind: ("target", "source"), BagClassifier.kind: ("", "image")}
SCALES = {"weights": "attention weight", "plain": "weight without the history", "history": "history F"}


class Side(NamedTuple):
    """The rows of a panel, or its columns."""

    name: str
    window: tuple[int, int]
    labels: list[str] | None  # if they fit
    inches: float
    points: float  # the labels' size

    @property
    def widest(self) -> float:
        """Of the tick labels, in inches."""
        font, texts = FontProperties(family=FONT, size=self.points), self.labels or [f"{self.window[1]:,}"]
        widths = (text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] for text in set(texts))
        return float(max(widths)) / 72


def paint(found: "AttentionMap") -> Work[bytes]:
    count, heads = len(found.layers) * len(found.heads), len(found.heads)
    across = heads if 1 < heads <= 8 else min(count, 4 if count <= 32 else 8)
    down = math.ceil(count / across)
    rows, columns = _sides(found, max(across, down))
    left, bottom = rows.widest + NAME, (max(columns.widest, 0.1) if columns.labels else 0.1) + NAME
    tall = max(down * (rows.inches + TITLE) - TITLE, 1.6)  # the colour bar needs this much
    width, height = left + across * (columns.inches + GAP) + BAR, bottom + tall + TITLE + 0.05
    figure = Figure((width, height), DPI, facecolor="white")
    canvas: Any = FigureCanvasAgg(figure)  # its methods have no types
    values = _shown(found)
    colours = _colours(found, values)
    canvas.draw()

    def add_axes(x: float, top: float, wide: float, high: float) -> Axes:
        return figure.add_axes((x / width, 1 - (top + high + TITLE + 0.05) / height, wide / width, high / height))

    for place in range(count):
        (layer, head), (row, column) = divmod(place, heads), divmod(place, across)
        axes = add_axes(
            left + column * (columns.inches + GAP), row * (rows.inches + TITLE), columns.inches, rows.inches
        )
        _panel(axes, found, values[layer, head], colours)
        if found.kind != BagClassifier.kind:
            axes.set_title(f"layer {found.layers[layer]}, head {found.heads[head]}", size=9, pad=4, **TEXT)
        _ticks(axes.yaxis, rows, shown=column == 0)
        _ticks(axes.xaxis, columns, shown=place + across >= count)
        axes.draw(canvas.get_renderer())
        yield
    bar = add_axes(width - BAR + 0.04, 0, 0.14, min(tall, 7))
    pooled = f"\n{found.pooling:,} × {found.pooling:,} tokens a cell" * (found.pooling > 1)
    figure.colorbar(colours, bar).set_label(SCALES[found.view] + pooled, size=9, **TEXT)
    if isinstance(colours.norm, TwoSlopeNorm):
        bar.set_yscale("linear")
    bar.tick_params(labelsize=8)
    bar.draw(canvas.get_renderer())
    yield
    file = io.BytesIO()
    Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").save(file, "PNG", dpi=(DPI, DPI), compress_level=3)
    return file.getvalue()


def _sides(found: "AttentionMap", panels: int) -> list[Side]:
    """A side with labels grows with its tokens. One without has a pixel or more for each cell of the default size."""
    most, usual = (10, 5.2) if panels == 1 else (6, 3.4) if panels == 2 else (3.8, 2.6) if panels <= 4 else (2.6, 2.0)
    tokens, windows = (found.query_tokens, found.key_tokens), (found.queries, found.keys)
    lengths = [stop - start for start, stop in windows]
    fitting = [each if each and found.pooling == 1 and len(each) * SMALLEST <= most else None for each in tokens]
    longest = max(len(each or "") for each in fitting)
    cell = min(max(usual / max(longest, 1), SMALLEST * 1.5), most / max(longest, 1), LARGEST)
    sides = []
    for name, window, length, each in zip(AXES[found.kind], windows, lengths, fitting, strict=True):
        if each:
            sides.append(Side(name, window, [*map(label, each)], max(length * cell, LARGEST), min(cell * 66, 9)))
        else:
            inches = usual * max(length / max(lengths), 0.4)
            sides.append(
                Side(f"{name} position" if found.kind != BagClassifier.kind else name, window, None, inches, 8)
            )
    return sides


def _shown(found: "AttentionMap") -> np.ndarray[Any, Any]:
    """Pooled history counts the future as 0, which would draw a line along the diagonal. This leaves it out."""
    if found.view != "history" or found.pooling == 1:
        return found.values
    queries, keys = (np.append(np.arange(*window, found.pooling), window[1]) for window in (found.queries, found.keys))
    gap = np.maximum(queries[:, None] - keys, 0)  # at each corner of a cell
    seen = -np.diff(np.diff(gap * (gap + 1) // 2, axis=0), axis=1)  # a cell's pairs with key <= query, from triangles
    pairs = np.outer(np.diff(queries), np.diff(keys))
    return np.asarray(found.values * (pairs / np.maximum(seen, 1)), np.float32)


def _colours(found: "AttentionMap", values: np.ndarray[Any, Any]) -> ScalarMappable:
    low, high = float(values.min()), float(values.max())
    norm: Normalize
    scheme: Colormap | str
    if low < 0:  # dilution's F, which favours a key where it is negative
        norm, scheme = TwoSlopeNorm(0, low, max(high, 1)), "RdBu_r"
    elif found.view == "history":
        norm, scheme = SymLogNorm(1, 0.5, vmin=0, vmax=high) if high > 100 else Normalize(0, high or 1), "viridis"
    elif found.key_length > LONG and found.kind != Translator.kind:
        even = min(found.pooling / found.key_length, high or 1)
        norm, scheme = LogNorm(even / 100, high or 1, clip=True), FADED
    else:
        norm, scheme = Normalize(0, high or 1), "Blues"
    return ScalarMappable(norm, scheme)


def _panel(axes: Axes, found: "AttentionMap", values: np.ndarray[Any, Any], colours: ScalarMappable) -> None:
    """Axes count tokens. Cells that lie wholly in the future are grey."""
    (top, bottom), (left, right), pooling = found.queries, found.keys, found.pooling
    pixels = colours.to_rgba(np.maximum(values, colours.norm.vmin or 0), bytes=True)
    if found.kind == LanguageModel.kind:
        last_query = np.minimum(np.arange(top, bottom, pooling) + pooling, bottom) - 1
        pixels[np.arange(left, right, pooling) > last_query[:, None]] = FUTURE
    extent = left - 0.5, left + values.shape[1] * pooling - 0.5, top + len(values) * pooling - 0.5, top - 0.5
    crowded = len(values) > axes.bbox.height or values.shape[1] > axes.bbox.width
    axes.imshow(pixels, aspect="auto", extent=extent, origin="upper", interpolation="hanning" if crowded else "nearest")
    axes.set(xlim=(left - 0.5, right - 0.5), ylim=(bottom - 0.5, top - 0.5))
    axes.spines[:].set(linewidth=0.5, position=("outward", 0.5))  # the first key's column is often the heaviest


def _ticks(axis: Axis, side: Side, *, shown: bool) -> None:
    if not shown:
        axis.set_ticks([])
        return
    axis.set_label_text(side.name, size=9, **TEXT)
    axis.set_tick_params(labelsize=side.points, length=0 if side.labels else 2.5, width=0.5, pad=3)
    if side.labels:
        upright = isinstance(axis, YAxis) or side.widest < side.inches / len(side.labels) * 0.9
        axis.set_ticks(range(*side.window), side.labels, rotation=0 if upright else 90, **TEXT)
    else:
        start, stop = side.window
        locator = MaxNLocator(max(int(side.inches * 1.5), 2), integer=True, steps=[1, 2, 2.5, 4, 5, 10])
        end = stop - (stop - start) * side.widest / 2 / side.inches  # a later label would run into the next panel's
        ticks = [int(tick) for tick in locator.tick_values(start, stop) if start <= tick < end]
        axis.set_ticks(ticks, [f"{tick:,}" for tick in ticks], **TEXT)
