"""The model as it is trained: its selectors read a standardised input, and count the keys that they let live."""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from heedful.model.lm import Block, LanguageModel
from heedful.model.selector import OFFSET, SLOPE, Selector
from heedful.training.convert.preset import ConvertPreset
from heedful.training.convert.twins import with_selectors

COUNTED = 128  # keys of a window
FIRST_VOTE = 4.0  # of any query on a key whose rate is 1. Large, so that q and k move slowly next to the rate
FLOOR = 0.05  # of the median channel's variance, added to each


class Standardiser(nn.RMSNorm):
    """A residual stream has a few huge channels and a large mean, which would swamp every update."""

    shift: Tensor

    def __init__(self, sample: Tensor, eps: float) -> None:
        """`sample` is [tokens, width]."""
        super().__init__(sample.shape[1], eps, device=sample.device)
        variance, mean = torch.var_mean(rms_norm(sample.float(), sample.shape[1:], eps=eps), 0)
        self.weight.requires_grad_(False).copy_((variance + FLOOR * variance.median() + eps).rsqrt())
        self.register_buffer("shift", mean * self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) - self.shift


class Learner(Selector):
    norm: Standardiser
    alive: Tensor  # [batch]: the share of keys that would be held at the end of the last windows

    @torch.no_grad()
    def __init__(self, sample: Tensor, eps: float, preset: ConvertPreset, share: float) -> None:
        """At first, every key fades alike, and lasts for `share` of a window. `sample` is of the layer's input."""
        super().__init__(sample.shape[1], preset.selector, eps)
        self.norm, self.lasts, size = Standardiser(sample, eps), preset.lasts, preset.selector.size
        self.register_buffer("alive", torch.zeros(preset.windows), persistent=False)
        self.ballot.weight[: 2 * size] *= 0.3
        self.ballot.bias.zero_()[[0, size]] = (FIRST_VOTE * size**0.5) ** 0.5
        self.rate.weight *= 0.3
        self.rate.bias.fill_((math.log(self.lasts / (FIRST_VOTE * share * preset.context)) - OFFSET) / SLOPE)
        self.to(sample.device)

    def forward(self, ballot: Tensor) -> tuple[Tensor, Tensor]:
        q, k = super().forward(ballot)
        with torch.no_grad():
            queries, stride = torch.arange(q.shape[1], device=q.device), max(1, q.shape[1] // COUNTED)
            some = slice(stride // 2, None, stride)
            votes = (k[:, some] @ q.mT).relu() * (queries[some, None] < queries)
            history = votes.sum(-1, dtype=torch.float32) * q.shape[2] ** -0.5
            self.alive.copy_((history <= self.lasts).float().mean(1))
        return q, k

    @torch.no_grad()
    def served(self) -> dict[str, Tensor]:
        """The weights of a plain `Selector` that votes alike. The bias makes up for the matrix's rounding."""
        weights = self.state_dict()
        shift = self.ballot.weight.bfloat16().float() @ weights.pop("norm.shift")
        return weights | {"ballot.bias": self.ballot.bias - shift}


@torch.no_grad()
def new_student(original: LanguageModel, preset: ConvertPreset, sample: Tensor, share: float) -> LanguageModel:
    """`sample` holds ids [batch, length], from which each layer's input is standardised."""
    student = with_selectors(original, preset.selector.model_copy(update={"cutoff": preset.soft_cutoff}))
    step = original.new_pass(0, sample.shape[1])
    x = original.embed(sample, step)
    for block, plain in zip(student.blocks, original.blocks, strict=True):
        inputs = x[:, 1:].flatten(0, 1)  # the first position is unlike any other
        cast(Block, block).attention.selector = Learner(inputs, original.config.norm_eps, preset, share)
        x = plain(x, step)
    return student


def learners(student: LanguageModel) -> list[Learner]:
    return cast(list[Learner], list(student.selectors()))
