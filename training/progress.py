"""What a run shows as it goes: a bar, a line for each validation, the metrics file and the plot."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from heedful.training import metrics
from heedful.training.metrics import Row
from heedful.training.recipe import Recipe

PLOT_EVERY = 60  # seconds; the GPU idles while it is drawn


class Progress:
    """Every process of a team keeps one, and only the leader's `shows`."""

    def __init__(self, recipe: Recipe, out: Path, first: int, shows: bool) -> None:
        self._recipe, self._out, self._shows = recipe, out, shows
        self._rows = metrics.rewind(out, first) if shows else []
        last = self._rows[-1] if self._rows else {}
        self._seconds, self._earlier_startup = last.get("seconds", 0.0), last.get("startup_seconds", 0.0)
        self._recent: list[dict[str, Tensor]] = []
        self._loss = ""

        model, steps = recipe.model, recipe.preset.schedule.steps
        size = sum(parameter.numel() for parameter in model.parameters())
        resuming = f", resuming at step {first}" * (first > 0)
        self._say(f"{model.kind} of {size / 1e6:.2f}M parameters on {model.device}{resuming}")
        self._bar = tqdm(initial=first, total=steps, unit="step", disable=None if shows else True)
        self._started = self._plotted = self._stepping_since = time.monotonic()

    def add(self, figures: dict[str, Tensor]) -> None:
        self._recent.append(figures)
        self._bar.update()

    @contextlib.contextmanager
    def row(self, done: int) -> Iterator[Row]:
        """The mean figures since the last row. The time that is spent inside does not count as training."""
        names, recent, recipe = list(self._recent[0]), self._recent, self._recipe
        table = torch.stack([figures[name].float() for figures in recent for name in names]).view(len(recent), -1)
        means = dict(zip(names, table.mean(0).tolist(), strict=True))
        recent.clear()
        self._seconds += time.monotonic() - self._stepping_since
        self._loss, startup = f"loss {means['loss']:.4f}", recipe.startup_seconds()
        self._bar.set_postfix_str(self._loss, refresh=False)
        yield {"step": done, **recipe.counts(done), **means} | {
            "rate": recipe.preset.schedule.rate(done - 1),
            "seconds": round(self._seconds - startup, 3),
            "startup_seconds": round(self._earlier_startup + startup, 3),
        }
        self._stepping_since = time.monotonic()

    def announce(self, done: int, scores: dict[str, float]) -> None:
        heading = f"step {done}/{self._recipe.preset.schedule.steps}  {time.monotonic() - self._started:.0f} s"
        figures = [f"{name} {value:.4f}" for name, value in scores.items()]
        self._say("  ".join(filter(None, [heading, self._loss, *figures])))

    def write(self, row: Row) -> None:
        if self._shows:
            metrics.append(self._out, row)
            self._rows.append(row)
            if time.monotonic() - self._plotted > PLOT_EVERY:
                self._plot()

    def close(self) -> None:
        self._bar.close()
        if self._rows:
            with contextlib.suppress(OSError):  # a full disk may be why the run is ending
                self._plot()

    def _plot(self) -> None:
        metrics.plot(self._out, self._rows)
        self._plotted = time.monotonic()

    def _say(self, line: str) -> None:
        if self._shows:
            tqdm.write(line)
            sys.stdout.flush()
