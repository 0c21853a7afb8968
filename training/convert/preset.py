"""The settings of a conversion."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from heedful.model.config import Config
from heedful.model.lm_config import SelectorConfig
from heedful.training.recipe import Decay, Preset, Rate, Schedule

CONTEXT = 8192  # unless the model's is shorter
SHORTEST = 256  # the report's facts and question must fit


class Shares(Config):
    """How often each kind of window is drawn. Chat is left out for a model without a chat template."""

    text: PositiveFloat = 0.68
    code: NonNegativeFloat = 0.16
    chat: NonNegativeFloat = 0.16


class ConvertPreset(Preset):
    schedule: Schedule = Schedule(steps=1500, warmup=20, decay=0.7, clip=0.01, validate_every=500, save_every=500)
    keep: float = Field(default=0.1, gt=0, lt=1)  # the share of the cache's bytes, at the end of a window
    context: int = Field(default=CONTEXT, ge=SHORTEST)  # tokens in a window
    batch_tokens: PositiveInt = 16384
    selector: SelectorConfig = SelectorConfig(size=16, hidden=64, cutoff=0.0625)  # as served
    soft_cutoff: PositiveFloat = 5.0  # in training
    lasts: PositiveFloat = 2.0  # the history, in training's units, up to which the served model will hold a key
    mix: Shares = Shares()
    facts_every: PositiveInt = 1024  # tokens, on average
    copies: float = Field(default=0.4, ge=0, le=1)  # the share of windows that repeat a passage from far back
    conversations: PositiveInt = 768  # that the model writes to train on
    matrix_lr: Rate = 2e-3
    weight_decay: Decay = 0.3  # of the matrices
    other_lr: Rate = 3e-3
    valid_windows: PositiveInt = 32  # at most: to fit `keep` on, and of each kind in the report
    recompute: bool | None = None  # activations in the backward pass; by default, if they would crowd the GPU
    compile: bool = True  # on a GPU

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.lasts > self.soft_cutoff:
            raise ValueError(f"lasts ({self.lasts}) can be at most soft_cutoff ({self.soft_cutoff})")
        return self

    @property
    def windows(self) -> int:
        """In a batch."""
        return max(1, self.batch_tokens // self.context)
