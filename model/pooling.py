"""Attention pooling: score the items of a set, softmax over the items, and sum.

Shapes: B sets of T items with D features each, and Q contexts a set with C features each.
A mask is boolean, [B, T], and True at the real items.
"""

import inspect
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from heedful.model.errors import InputError


def zero_padding(items: Tensor, mask: Tensor | None) -> Tensor:
    """[B, T, ...] with zeros at the padding. Multiplying by the mask would not do: 0 × NaN is NaN."""
    if mask is None:
        return items
    if mask.dtype != torch.bool or mask.shape != items.shape[:2]:
        raise InputError(
            f"the mask is {mask.dtype} {list(mask.shape)}, and should be torch.bool {list(items.shape[:2])}"
        )
    return items.masked_fill(~mask.reshape(mask.shape + (1,) * (items.ndim - 2)), 0)


def masked_mean(items: Tensor, mask: Tensor | None = None) -> Tensor:
    """[B, T, D] to [B, D]: the mean of the real items, or zeros where a set has none."""
    count = max(items.shape[1], 1) if mask is None else mask.sum(-1).clamp(min=1)[..., None, None]
    return (zero_padding(items, mask) / count).sum(1)


def masked_softmax(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """Softmax over the last axis. Padding gets exactly 0, also in a row that is all padding."""
    if mask is None:
        return scores.softmax(-1)
    padding = ~mask
    scores = scores.masked_fill(padding, -math.inf).masked_fill(padding.all(-1, keepdim=True), 0)
    return scores.softmax(-1).masked_fill(padding, 0)


class Score(nn.Module):
    """Says how much each item matters. The part that needs no context is `keys`, which a decoder computes once."""

    def __init__(self, dim: int, context_dim: int, hidden: int) -> None:
        super().__init__()

    def keys(self, items: Tensor) -> Tensor:
        """[B, T, D] to [B, T, K]."""
        return items

    def forward(self, keys: Tensor, contexts: Tensor) -> Tensor:
        """[B, T, K] and [B, Q, C] to scores [B, Q, T]."""
        raise NotImplementedError


class IndependentScore(Score):
    """v · tanh(W h): each item is judged alone."""

    def __init__(self, dim: int, context_dim: int, hidden: int) -> None:
        super().__init__(dim, context_dim, hidden)
        self.item, self.out = nn.Linear(dim, hidden), nn.Linear(hidden, 1, bias=False)

    def keys(self, items: Tensor) -> Tensor:
        scores: Tensor = self.out(self.item(items).tanh())
        return scores

    def forward(self, keys: Tensor, contexts: Tensor) -> Tensor:
        return keys.mT.expand(-1, contexts.shape[1], -1)


class DotScore(Score):
    """h · c / √C."""

    def __init__(self, dim: int, context_dim: int, hidden: int) -> None:
        super().__init__(dim, context_dim, hidden)
        if dim != context_dim:
            raise InputError(f"the dot score needs items and contexts of one width, and got {dim} and {context_dim}")

    def forward(self, keys: Tensor, contexts: Tensor) -> Tensor:
        return contexts @ keys.mT / math.sqrt(keys.shape[-1])


class GeneralScore(DotScore):
    """(W h) · c / √C, which is bilinear in the item and the context."""

    def __init__(self, dim: int, context_dim: int, hidden: int) -> None:
        super().__init__(context_dim, context_dim, hidden)
        self.item = nn.Linear(dim, context_dim, bias=False)

    def keys(self, items: Tensor) -> Tensor:
        keys: Tensor = self.item(items)
        return keys


class AdditiveScore(Score):
    """v · tanh(W h + U c). It holds [B, Q, T, hidden] numbers, where the others hold [B, Q, T]."""

    def __init__(self, dim: int, context_dim: int, hidden: int) -> None:
        super().__init__(dim, context_dim, hidden)
        self.item, self.context = nn.Linear(dim, hidden), nn.Linear(context_dim, hidden, bias=False)
        self.out = nn.Linear(hidden, 1, bias=False)

    def keys(self, items: Tensor) -> Tensor:
        keys: Tensor = self.item(items)
        return keys

    def forward(self, keys: Tensor, contexts: Tensor) -> Tensor:
        scores: Tensor = self.out((keys[:, None] + self.context(contexts)[:, :, None]).tanh())
        return scores.squeeze(-1)


SCORES = {"independent": IndependentScore, "dot": DotScore, "general": GeneralScore, "additive": AdditiveScore}


class Memory(NamedTuple):
    """Items made ready for any number of `Attention.attend` calls."""

    items: Tensor  # [B, T, D], zero at the padding
    keys: Tensor  # [B, T, K]
    mask: Tensor | None  # [B, T]

    def select(self, rows: Tensor) -> "Memory":
        """Some of the sets, such as the sentences that a beam search has not finished."""
        return Memory(self.items[rows], self.keys[rows], None if self.mask is None else self.mask[rows])


class Attention(nn.Module):
    """Gives each item a weight. A set's weights sum to 1, or are all 0 if it is all padding.

    `score` is "independent", "dot", "general" or "additive". `context_dim` and `hidden` default to `dim`.
    """

    def __init__(self, score: str, dim: int, context_dim: int | None = None, hidden: int | None = None) -> None:
        super().__init__()
        if score not in SCORES:
            raise InputError(f"unknown score {score!r}: choose from {', '.join(SCORES)}")
        self.dim, self.context_dim = dim, context_dim or dim
        self.score = SCORES[score](dim, self.context_dim, hidden or dim)

    def forward(self, items: Tensor, mask: Tensor | None = None, context: Tensor | None = None) -> Tensor:
        """Weights [B, T] for a context [B, C], or [B, Q, T] for [B, Q, C]. The default is the items' mean."""
        memory = self.remember(items, mask)
        return self._weigh(memory, masked_mean(items, mask) if context is None else context)

    def remember(self, items: Tensor, mask: Tensor | None = None) -> Memory:
        """Do the work on `items` [B, T, D] that no context changes."""
        if items.ndim != 3 or items.shape[2] != self.dim:
            raise InputError(f"the items are {list(items.shape)}, and should be [B, T, {self.dim}]")
        items = zero_padding(items, mask)
        return Memory(items, self.score.keys(items), mask)

    def attend(self, memory: Memory, context: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted sum and its weights: [B, Q, D] and [B, Q, T] for [B, Q, C], and likewise without Q."""
        weights = self._weigh(memory, context)
        return (weights @ memory.items if context.ndim == 3 else weighted_sum(memory.items, weights)), weights

    def _weigh(self, memory: Memory, context: Tensor) -> Tensor:
        sets, width = len(memory.items), self.context_dim
        if context.ndim not in (2, 3) or (len(context), context.shape[-1]) != (sets, width):
            raise InputError(
                f"the context is {list(context.shape)}, and should be [{sets}, {width}] or [{sets}, Q, {width}]"
            )
        if context.ndim == 2:
            return masked_softmax(self.score(memory.keys, context[:, None])[:, 0], memory.mask)
        return masked_softmax(self.score(memory.keys, context), None if memory.mask is None else memory.mask[:, None])


def weighted_sum(features: Tensor, weights: Tensor) -> Tensor:
    """[B, T, D] and [B, T] to [B, D]."""
    return (features * weights[..., None]).sum(1)


def _repeat_into_padding(features: Tensor, mask: Tensor | None) -> Tensor:
    """[B, T, D] with a real item at the padding. Zeros might score so well that the real weights round to 0."""
    if mask is None:
        return features
    first = mask & (mask.cumsum(1) == 1)
    return torch.where(mask[..., None], features, zero_padding(features, first).sum(1, keepdim=True))


class Combiner(nn.Module):
    """Pools a set into one vector, [B, T, D] to [B, D'].

    `feature_extraction` takes the items to features [B, T, D']. `weight_selection` takes those to weights that sum
    to 1 over T, as [B, T] or [B, T, 1]. If it has a `mask` argument, as `Attention` does, it is given the mask.
    Otherwise the padding's weights are dropped and the rest are normalised again.
    """

    def __init__(self, feature_extraction: nn.Module, weight_selection: nn.Module) -> None:
        super().__init__()
        self.feature_extraction, self.weight_selection = feature_extraction, weight_selection
        self._passes_mask = (
            "mask" in inspect.signature(getattr(weight_selection, "forward", weight_selection)).parameters
        )

    def forward(self, items: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.pool(items, mask)[0]

    def pool(self, items: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The pooled features [B, D'], and the weights [B, T] that made them."""
        features = self.feature_extraction(zero_padding(items, mask))
        if features.ndim != 3 or features.shape[:2] != items.shape[:2]:
            raise InputError(
                f"feature_extraction took {list(items.shape)} to {list(features.shape)}, and should give [B, T, D']"
            )
        features = zero_padding(features, mask)
        if self._passes_mask:
            weights = self.weight_selection(features, mask=mask)
        else:
            weights = self.weight_selection(_repeat_into_padding(features, mask))
        sets, length, _ = features.shape
        if weights.shape not in ((sets, length), (sets, length, 1)):
            raise InputError(
                f"weight_selection gave {list(weights.shape)} for features {list(features.shape)}, "
                f"and should give [{sets}, {length}] or [{sets}, {length}, 1]"
            )
        weights = zero_padding(weights.reshape(sets, length), mask)
        if mask is not None and not self._passes_mask:
            total = weights.sum(1, keepdim=True)
            weights = weights / total.masked_fill(total == 0, 1)
        return weighted_sum(features, weights), weights
