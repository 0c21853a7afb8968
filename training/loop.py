"""The one training loop: schedule, progress, validation, saving and exact resumption."""

import hashlib
import math
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

from heedful.model.base import Model
from heedful.model.config import Config
from heedful.model.errors import InputError
from heedful.training.state import RunState

REPORT_EVERY = 10  # steps; reading the loss waits for the GPU


class Schedule(Config):
    steps: PositiveInt
    warmup: NonNegativeInt = 30  # steps over which the learning rates rise
    decay: float = Field(default=0.5, ge=0, le=1)  # the last share of the steps, over which they fall to zero
    clip: PositiveFloat = 1.0  # the largest gradient norm
    validate_every: PositiveInt = 200  # steps
    save_every: PositiveInt = 200  # steps
    seed: int = Field(default=0, ge=0, lt=2**63)

    def rate(self, step: int) -> float:
        """The share of its peak learning rate that each optimizer uses at `step`."""
        return min(1, (step + 1) / max(self.warmup, 1), (self.steps - step) / max(self.decay * self.steps, 1))


class Preset(Config):
    """Everything that decides a run, apart from its data."""

    schedule: Schedule


class Recipe(ABC):
    """What is particular to one kind of model. Seed torch with `schedule.seed` before building the model."""

    preset: Preset
    model: Model
    data_digest: str  # see `digest`; a run resumes only on the same data

    @abstractmethod
    def optimizers(self) -> list[Optimizer]:
        """Each at its peak learning rate."""

    @abstractmethod
    def loss(self, step: int, rng: np.random.Generator) -> Tensor:
        """The loss of one batch. Draw it from `step`, `rng` and torch's generator alone, so that resuming is exact."""

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Named figures on held-out data. Called in eval mode, without gradients."""


def digest(parts: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part).digest())
    return total.hexdigest()


def train(recipe: Recipe, out: Path) -> dict[str, float]:
    """Train into the checkpoint folder `out`, resuming the run that it holds. Returns the last validation."""
    model, schedule = recipe.model, recipe.preset.schedule
    optimizers = recipe.optimizers()
    state = RunState(out, model, optimizers, recipe.preset.model_dump(mode="json") | {"data": recipe.data_digest})
    first = state.resume()
    peaks = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    size = sum(parameter.numel() for parameter in model.parameters())
    _say(
        f"{model.kind} of {size / 1e6:.2f}M parameters on {model.device}" + f", resuming at step {first}" * (first > 0)
    )

    started, recent = time.monotonic(), []
    with tqdm(range(first, schedule.steps), initial=first, total=schedule.steps, unit="step", disable=None) as bar:
        for step in bar:
            rng = np.random.default_rng([schedule.seed, step])
            torch.manual_seed(int(rng.integers(2**63)))
            for group, peak in peaks:
                group["lr"] = peak * schedule.rate(step)
            recent.append(_step(recipe, optimizers, step, rng))

            done = step + 1
            saving = done % schedule.save_every == 0 or done == schedule.steps
            validating = done % schedule.validate_every == 0 and done < schedule.steps
            if saving or validating or done % REPORT_EVERY == 0:
                loss = torch.stack(recent).mean().item()
                recent.clear()
                if not math.isfinite(loss):
                    raise InputError(f"the loss is {loss} by step {done}: lower the learning rate")
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
            if saving:
                state.save(done)
            if validating:
                _validate(recipe, f"step {done}/{schedule.steps}  {time.monotonic() - started:.0f} s  loss {loss:.4f}")
    return _validate(recipe, f"step {schedule.steps}/{schedule.steps}  {time.monotonic() - started:.0f} s")


def _step(recipe: Recipe, optimizers: list[Optimizer], step: int, rng: np.random.Generator) -> Tensor:
    if not recipe.model.training:
        recipe.model.train()
    loss = recipe.loss(step, rng)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(recipe.model.parameters(), recipe.preset.schedule.clip)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


@torch.no_grad()
def _validate(recipe: Recipe, heading: str) -> dict[str, float]:
    recipe.model.eval()
    figures = recipe.validate()
    _say("  ".join([heading, *(f"{name} {value:.4f}" for name, value in figures.items())]))
    return figures


def _say(line: str) -> None:
    tqdm.write(line)
    sys.stdout.flush()
