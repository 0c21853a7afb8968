"""The settings of a language model's run."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from heedful.model.config import Config
from heedful.model.errors import InputError
from heedful.model.lm_config import LMConfig
from heedful.training.recipe import Decay, Preset, Rate, Schedule

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=2**53)]


class Repeats(Config):
    """Planted repeats, which teach a small model to retrieve. Books alone don't."""

    early: float = Field(default=0.4, ge=0, le=0.45)  # the share of a window's tokens that repeat an earlier string
    late: float = Field(default=0.05, ge=0, le=0.45)
    switch: Share = 0.25  # of the steps, after which `late` holds
    length: PositiveInt = 12  # tokens in a string
    far: bool = False  # whether every string is written once before any comes again
    sparse: bool = False  # whether the other half of the windows get some strings too, often only a few
    siblings: Share = 0  # of the strings, that differ from another in only a few tokens
    loops: Share = 0  # of the windows with all their strings, after `switch`: their text is one passage, over and over

    def share(self, progress: float) -> float:
        return self.early if progress < self.switch else self.late


class LMPreset(Preset):
    model: LMConfig  # vocab_size is the most pieces to learn; the model gets its tokenizer's size
    batch_tokens: Count  # in a step, over all processes
    micro_tokens: PositiveInt = 65536  # that a process holds at once; it accumulates the gradients of the rest
    curriculum: tuple[tuple[Share, PositiveInt], ...] = ()  # (until this share of the steps, window); then `context`
    stretch: tuple[Share, PositiveInt] | None = None  # (from this share of the steps, window): beyond `context`
    repeats: Repeats = Repeats()
    memory_loss: NonNegativeFloat = 0.0  # the weight of selective layers' mean relu(1 - F / 16)
    memory_ramp: Share = 0.3  # of the steps, over which that weight rises from zero
    matrix_lr: Rate = 4e-3  # Muon, for the blocks' matrices
    other_lr: Rate = 5e-3  # AdamW, for the embedding and the gains
    weight_decay: Decay = 0.05
    valid_tokens: Count = 400_000  # scored at each validation, in windows spread over the held-out text
    skip: bool = True  # whether selective layers leave out dead keys
    compile: bool = True  # on a GPU: torch.compile and CUDA graphs

    @model_validator(mode="after")
    def _stretches(self) -> Self:
        if self.longest < self.model.context:
            raise ValueError(f"stretch must reach model.context ({self.model.context}) or more, or else be null")
        return self

    @property
    def longest(self) -> int:
        return self.stretch[1] if self.stretch else self.model.context

    def window(self, step: int) -> int:
        if self.stretch and step >= self.stretch[0] * self.schedule.steps:
            return self.longest
        lengths = [length for until, length in self.curriculum if step < until * self.schedule.steps]
        return min([*lengths, self.model.context])

    def windows(self, length: int) -> int:
        """How many make a batch."""
        return max(1, self.batch_tokens // length)

    def tokens(self, steps: int) -> int:
        """How many the first `steps` train on."""
        turns = [*self.curriculum, *filter(None, [self.stretch])]
        changes = sorted(min(steps, math.ceil(share * self.schedule.steps)) for share, _ in turns)
        phases = ((last - first, self.window(first)) for first, last in pairwise([0, *changes, steps]))
        return sum(count * self.windows(length) * length for count, length in phases)

    def memory_weight(self, step: int) -> float:
        progress = step / self.schedule.steps
        return self.memory_loss * (progress / self.memory_ramp if progress < self.memory_ramp else 1)


def small() -> LMPreset:
    """The shipped models' first run: 8M parameters at 16K. Wants a GPU."""
    return LMPreset(
        model=LMConfig(vocab_size=8192, layers=8, width=256, hidden=640, heads=4, context=16384),
        schedule=Schedule(steps=1500, report_every=25, validate_every=300, save_every=300),
        batch_tokens=65536,
        curriculum=((0.25, 1024), (0.6, 2048)),
        memory_loss=0.02,
    )


def long() -> LMPreset:
    """For a run that starts from a `small` one, and teaches it to retrieve from far back in monotonous text."""
    return LMPreset(
        model=small().model,
        schedule=Schedule(steps=2000, decay=0.8, report_every=25, validate_every=1000, save_every=1000),
        batch_tokens=65536,
        curriculum=((0.4, 2048),),
        repeats=Repeats(late=0.12, switch=0, far=True, sparse=True, siblings=0.25, loops=0.4),
        memory_loss=0.08,
        memory_ramp=0,
        matrix_lr=3e-3,
    )


def longer() -> LMPreset:
    """A short, gentle run after `long`. It ends far beyond the context, and copies longer strings."""
    windows = ["schedule.steps=500", "curriculum=[]", "stretch=[0.5,131072]"]
    repeats = ["repeats.length=24", "repeats.late=0.2", "repeats.loops=0.7"]
    return long().override([*windows, *repeats, "memory_loss=0.15", "matrix_lr=8e-4", "other_lr=1e-3"])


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


def published() -> LMPreset:
    """Royer Research Labs' network of 209M parameters, at 16K, for their 4.2B tokens. The optimizers are ours."""
    shape = {"vocab_size": 50304, "layers": 24, "width": 768, "hidden": 2048, "heads": 12, "context": 16384}
    parts = {"norm": "layer", "norm_eps": 1e-5, "embedding_norm": False, "qk_norm": False, "key_shift": False}
    return LMPreset(
        model=LMConfig.parse(shape | parts),
        schedule=Schedule(steps=32_000, warmup=300, validate_every=500, save_every=500),
        batch_tokens=131_072,
        micro_tokens=32768,
        repeats=Repeats(early=0, late=0),
        matrix_lr=1e-3,
        other_lr=1e-3,
        weight_decay=0.1,
    )


PRESETS = {"small": small, "long": long, "longer": longer, "tiny": tiny, "209m": published}


def choose(
    name: str, operator: str | None = None, overrides: Iterable[str] = (), model: LMConfig | None = None
) -> LMPreset:
    """A preset with `operator` in every layer, and then with assignments such as "schedule.seed=1" applied.

    `model` takes the place of the preset's own, for a run that starts from trained weights.
    """
    if name not in PRESETS:
        raise InputError(f"there is no preset named {name!r}; choose from {', '.join(PRESETS)}")
    chosen = [f'model.operators=["{operator}"]'] if operator else []
    positions = ["model.positions=rope"] if operator == "softmax" else []
    preset = PRESETS[name]().model_copy(update={"model": model} if model else {})
    return preset.override([*chosen, *positions, *overrides])
