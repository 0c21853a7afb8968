"""The one training loop: steps, validation, saving and exact resumption, in one process or several."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from heedful.model.errors import InputError
from heedful.training.progress import Progress
from heedful.training.recipe import Recipe
from heedful.training.state import RunState, check_out
from heedful.training.team import Team

LOCK = ".lock"


class Stepper:
    """Takes a recipe's steps, without ever waiting for the GPU."""

    def __init__(self, recipe: Recipe, team: Team) -> None:
        self.optimizers = recipe.optimizers()
        self.weights = [weight for weight in recipe.model.parameters() if weight.requires_grad]
        self._recipe, self._team = recipe, team
        self._peaks = [[group["lr"] for group in optimizer.param_groups] for optimizer in self.optimizers]

    def take(self, step: int) -> dict[str, Tensor]:
        recipe, schedule = self._recipe, self._recipe.preset.schedule
        rng = np.random.default_rng([schedule.seed, step])
        torch.manual_seed(int(rng.integers(2**63)))
        if not recipe.model.training:
            recipe.model.train()
        figures = {name: value.detach() for name, value in recipe.backward(step, rng).items()}
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        self._team.add_up([*gradients, *figures.values()])
        figures["gradient norm"] = torch.nn.utils.clip_grad_norm_(self.weights, schedule.clip)
        for optimizer, peaks in zip(self.optimizers, self._peaks, strict=True):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * schedule.rate(step)
            optimizer.step()
        torch._foreach_zero_(gradients)  # in place, since a CUDA graph adds to these very tensors
        return figures


def train(recipe: Recipe, out: Path) -> dict[str, float]:
    """Train into the checkpoint folder `out`, resuming the run that it holds. Returns the last validation."""
    team, schedule = Team.find(), recipe.preset.schedule
    if team.size > 1 and not recipe.divides_batches:
        raise InputError(f"a {recipe.model.kind} trains in one process: leave out torchrun")
    team.join(recipe.model.device)
    stepper = Stepper(recipe, team)
    state = RunState(out, recipe, stepper.optimizers)
    with _claimed(out) if team.leads else contextlib.nullcontext():
        first, scores = state.resume(team), None
        with contextlib.closing(Progress(recipe, out, first, team.leads)) as progress:
            for done in range(first + 1, schedule.steps + 1):
                progress.add(stepper.take(done - 1))
                saving, validating, reporting = (
                    done % every == 0 or done == schedule.steps
                    for every in (schedule.save_every, schedule.validate_every, schedule.report_every)
                )
                if saving or validating or reporting:
                    with progress.row(done) as row:
                        _check(row, done)
                        if validating:
                            row |= _check(scores := _validate(recipe), done)
                            progress.announce(done, scores)
                        progress.write(row)  # first, so that a saved step always has its row
                        if saving:
                            team.by_leader(partial(state.save, done))
            if scores is None:  # the run was finished already
                progress.announce(first, scores := _validate(recipe))
    return scores


@contextlib.contextmanager
def _claimed(out: Path) -> Iterator[None]:
    check_out(out)
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / LOCK, timeout=0):
            yield
    except Timeout:
        raise InputError(f"another process is training in {out}") from None
    except OSError as error:
        if isinstance(error, BrokenPipeError):
            raise
        advice = "The last checkpoint is whole: repeat the command to resume"
        raise InputError(f"could not write in {out}: {error.strerror or error}. {advice}") from None


@torch.no_grad()
def _validate(recipe: Recipe) -> dict[str, float]:
    recipe.model.eval()
    return recipe.validate()


def _check(figures: dict[str, float], done: int) -> dict[str, float]:
    for name, value in figures.items():
        if not math.isfinite(value):
            raise InputError(f"the {name} is {value} by step {done}: lower the learning rate")
    return figures
