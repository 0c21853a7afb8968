"""What the training loop needs to know about a kind of model."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.optim import Optimizer

from heedful.model.base import Model
from heedful.model.config import Config

Rate = Annotated[float, Field(gt=0, le=1e6)]  # far past any use, but its products still fit in float32
Decay = Annotated[float, Field(ge=0, le=1e6)]


class Schedule(Config):
    steps: PositiveInt
    warmup: NonNegativeInt = 30  # steps over which the learning rates rise
    decay: float = Field(default=0.5, ge=0, le=1)  # the last share of the steps, over which they fall to zero
    clip: PositiveFloat = 1.0  # the largest gradient norm
    report_every: PositiveInt = 10  # steps; reading the loss waits for the GPU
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
    """Seed torch with `schedule.seed` before building the model. Its parameters that require a gradient are trained."""

    divides_batches: ClassVar[bool] = False  # whether `backward` takes only its process's share under torchrun

    preset: Preset
    model: Model
    data_digest: str  # see `digest`; a run resumes only on the same data
    start_digest: str | None = None  # of the trained weights that it began with, if any

    @abstractmethod
    def optimizers(self) -> list[Optimizer]:
        """Each at its peak learning rate."""

    @abstractmethod
    def backward(self, step: int, rng: np.random.Generator) -> dict[str, Tensor]:
        """Add one batch's gradients to the parameters', and return its figures: scalars, with "loss" among them.

        Draw the batch from `step`, `rng` and torch's generator alone, so that resuming is exact. The gradients and the
        figures of several processes are added up.
        """

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Named figures on held-out data. Called in eval mode, without gradients."""

    def state(self) -> Mapping[str, Tensor]:
        """All that training changes, outside the optimizers. Resuming copies into these tensors."""
        return self.model.state_dict()

    def save(self, out: Path) -> None:
        """Write what users load, atomically."""
        self.model.save(out)

    def counts(self, steps: int) -> dict[str, int]:
        """For the metrics: how much the first `steps` have trained on."""
        return {}

    def startup_seconds(self) -> float:
        """For the metrics: how much of the time in `backward` so far went to compiling."""
        return 0.0


def digest(parts: Iterable[bytes | memoryview]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part).digest())
    return total.hexdigest()
