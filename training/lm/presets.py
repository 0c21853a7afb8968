"""The settings of a language model's run."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from heedful.model.config import Config
from heedful.model.lm_config import LMConfig
from heedful.training.loop import Preset, Schedule

Share = Annotated[float, Field(ge=0, le=1)]


class Repeats(Config):
    """Planted repeats, which teach a small model to retrieve. Books alone don't."""

    early: float = Field(default=0.4, ge=0, le=0.45)  # the share of a window's tokens that repeat an earlier string
    late: float = Field(default=0.05, ge=0, le=0.45)
    switch: Share = 0.25  # of the steps, after which `late` holds


class LMPreset(Preset):
    model: LMConfig  # vocab_size is a ceiling: a small corpus yields fewer pieces
    batch_tokens: PositiveInt
    curriculum: tuple[tuple[Share, PositiveInt], ...] = ()  # (until this share of the steps, window); then `context`
    repeats: Repeats = Repeats()
    memory_loss: NonNegativeFloat = 0.0  # the weight of selective layers' mean relu(1 - F / 16)
    memory_ramp: Share = 0.3  # of the steps, over which that weight rises from zero
    matrix_lr: PositiveFloat = 4e-3  # Muon, for the blocks' matrices
    other_lr: PositiveFloat = 5e-3  # AdamW, for the embedding and the gains
    weight_decay: NonNegativeFloat = 0.05
    valid_tokens: PositiveInt = 400_000  # scored at each validation, in windows spread over the held-out text

    def window(self, step: int) -> int:
        lengths = [length for until, length in self.curriculum if step < until * self.schedule.steps]
        return min([*lengths, self.model.context])


def small() -> LMPreset:
    """The shipped models: 8M parameters at 16K. Wants a GPU."""
    return LMPreset(
        model=LMConfig(vocab_size=8192, layers=8, width=256, hidden=640, heads=4, context=16384),
        schedule=Schedule(steps=1500, validate_every=300, save_every=300),
        batch_tokens=65536,
        curriculum=((0.25, 1024), (0.6, 2048)),
        memory_loss=0.02,
    )


def tiny() -> LMPreset:
    """Learns words and some grammar in under a minute on a CPU."""
    return LMPreset(
        model=LMConfig(vocab_size=1024, layers=2, width=128, hidden=320, heads=4, head_dim=32, context=128),
        schedule=Schedule(steps=500, warmup=10, validate_every=50, save_every=50),
        batch_tokens=2048,
        repeats=Repeats(early=0, late=0),
        matrix_lr=1e-2,
        other_lr=1e-2,
        valid_tokens=16384,
    )


PRESETS = {"small": small, "tiny": tiny}
