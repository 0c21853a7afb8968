"""The steps of sampling, in PyTorch. Scores are float32, [batch, tokens], and -inf marks a token that is out."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Settings(NamedTuple):
    """The columns of one float32 table, each [batch, 1]."""

    repetition: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor  # over 1 where it is off
    typical_p: Tensor  # likewise
    floor: Tensor  # the logarithm of min-p
    frequency: Tensor
    presence: Tensor
    noisy: Tensor  # 0 for a greedy row, or 1


class Penalties(NamedTuple):
    rows: Tensor  # [batch], in the next two
    biases: Tensor  # [all rows, tokens]
    written: Tensor  # [all rows, tokens]: how often; and a half for being in the prompt
    early: Tensor  # [batch]: whether it is too early to end
    is_end: Tensor  # [tokens], int8


def shape(logits: Tensor, settings: Settings, penalties: Penalties | None) -> Tensor:
    """The scores after biases, penalties and temperature. Each row's best is 0."""
    scores, repetition = logits, settings.repetition
    if penalties:
        scores = scores + penalties.biases.index_select(0, penalties.rows)
        written = penalties.written.index_select(0, penalties.rows)
        scores = torch.where(written > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
        scores = scores.addcmul(written.floor(), settings.frequency, value=-1)
        scores = scores.addcmul(written >= 1, settings.presence, value=-1)
        scores = scores.masked_fill(penalties.is_end.bool() & penalties.early.bool()[:, None], -torch.inf)
    return (scores - scores.amax(1, keepdim=True)) / settings.temperature


def keep_leading(scores: Tensor, distance: Tensor, share: Tensor, most: Tensor | None = None) -> Tensor:
    """Keep the `most` tokens whose distance is nearest 0, and of those the fewest that hold `share` of their weight."""
    order = _argsort(distance.abs())
    ordered = scores.gather(1, order)
    if most is not None:
        ordered.masked_fill_(torch.arange(scores.shape[1], device=scores.device) >= most, -torch.inf)
    p = ordered.softmax(1)
    return scores.scatter(1, order, ordered.masked_fill_(p.cumsum(1) - p >= share, -torch.inf))


def draw(scores: Tensor, settings: Settings, salts: Tensor, keys: Tensor) -> Tensor:
    """Of the scores from the floor up, the argmax with Gumbel noise, which hashes salts [tokens] with keys [batch]."""
    bits = (salts * keys[:, None]) >> 41  # 23 of them, signed
    uniform = (bits + (2**22 + 0.5)) / 2**23
    perturbed = scores.addcmul(uniform.log_().neg_().log_(), settings.noisy, value=-1)
    return perturbed.masked_fill_(scores < settings.floor, -torch.inf).argmax(1)


def _argsort(x: Tensor) -> Tensor:
    """NumPy's vectorised sort is ten times faster than PyTorch's on a CPU."""
    return x.argsort(1) if x.is_cuda else torch.from_numpy(np.argsort(x.numpy(), 1))
