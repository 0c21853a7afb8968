"""The evaluations' results as tables, one model after another, and as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from heedful.model.checkpoint import replace_file
from heedful.training.evals.books import Books, Stretch
from heedful.training.evals.loss import Loss
from heedful.training.evals.needle import Needle


def write_json(path: Path, content: object) -> None:
    replace_file(path, f"{json.dumps(content, indent=1)}\n".encode())


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, markdown: bool = False) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(line, widths, strict=True)] for line in lines]
    if markdown:
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def short(tokens: float) -> str:
    """16384 as 16K."""
    return f"{tokens / 1024:.0f}K" if tokens and (tokens % 1024 == 0 or tokens > 100_000) else f"{tokens:.0f}"


def harm(stretch: Stretch) -> str:
    return f"{stretch.harm:+.3f}" + ("" if stretch.margin is None else f" ± {stretch.margin:.3f}")


def needle_table(results: Mapping[str, Needle]) -> str:
    header = [
        "model",
        "setting",
        "length",
        "accuracy",
        "95% interval",
        "greedy",
        "by depth, first to last",
        "distracted",
    ]
    rows = [
        [
            name,
            cell.setting,
            short(cell.length),
            f"{cell.accuracy:.2f}",
            "{:.2f} to {:.2f}".format(*cell.interval),
            f"{cell.greedy:.2f}",
            " ".join(f"{share:.2f}" for share in cell.by_depth),
            f"{cell.distracted} of {cell.misses} misses" if cell.setting == "distractors" else "",
        ]
        for name, result in results.items()
        for cell in result.cells
    ]
    first = next(iter(results.values()))
    return f"{table(header, rows)}\n{first.cells[0].trials} trials a row; chance is {first.chance}"


def books_table(results: Mapping[str, Books]) -> str:
    header = ["model", "window", "positions", "books", "whole prefix", "rolling", "whole - rolling"]
    rows = [
        [
            name,
            short(result.window),
            f"{short(part.start)} to {short(part.stop)}",
            part.books,
            f"{part.whole:.3f}",
            f"{part.rolling:.3f}",
            harm(part),
        ]
        for name, result in results.items()
        for part in result.stretches
    ]
    return f"{table(header, rows)}\nnats per token, with 95% intervals over books; above zero, distant text hurts"


def loss_table(results: Mapping[str, Loss]) -> str:
    rows = [
        [
            name,
            result.window,
            result.tokens,
            f"{result.loss:.4f}",
            f"{result.bits_per_byte:.4f}",
            f"{result.alive:.1%}",
            " ".join(f"{share:.1%}" for share in result.alive_by_layer),
        ]
        for name, result in results.items()
    ]
    return table(["model", "window", "tokens", "loss", "bits/byte", "keys alive", "by layer"], rows)
