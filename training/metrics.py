"""A run's figures: a JSON Lines file, and a plot of the loss."""

import contextlib
import io
import json
from collections.abc import Sequence
from pathlib import Path

from heedful.model.checkpoint import replace_file

METRICS, PLOT = "metrics.jsonl", "loss.png"
CURVES = {"loss": ("training", "-"), "valid loss": ("held out", "o-")}  # figure: label, style

Row = dict[str, float]


def read(out: Path) -> list[Row]:
    """The rows of the run in `out`, without any that a crash or a full disk cut short."""
    rows = []
    with contextlib.suppress(FileNotFoundError):
        for line in (out / METRICS).read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
    return rows


def rewind(out: Path, step: int) -> list[Row]:
    """Drop the rows after `step`, which a resumed run will write again. Returns the others."""
    rows = [row for row in read(out) if row["step"] <= step]
    replace_file(out / METRICS, "".join(map(_line, rows)).encode())
    return rows


def append(out: Path, row: Row) -> None:
    with (out / METRICS).open("a") as file:
        file.write(_line(row))


def plot(out: Path, rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure, picture = Figure((7, 4), dpi=110), io.BytesIO()
    figure.subplots_adjust(0.1, 0.13, 0.97, 0.96)
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    for name, (label, style) in CURVES.items():
        if points := [(row["step"], row[name]) for row in rows if name in row]:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1.2, markersize=4)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.savefig(picture, format="png")
    replace_file(out / PLOT, picture.getvalue())


def _line(row: Row) -> str:
    return json.dumps(row) + "\n"
