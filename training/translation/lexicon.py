"""A table of word-for-word translations, which shows the decoder where to look."""

import torch
from torch import Tensor

from heedful.model.translation.vocabulary import PAD
from heedful.training.translation.batches import Batches


class Lexicon:
    """P(target token | source token) under IBM Model 1, fitted by expectation maximisation."""

    def __init__(self, batches: Batches, tokens: int, device: torch.device, rounds: int = 4) -> None:
        self._table = torch.ones(tokens, tokens, device=device)  # [source, target]
        self._table[PAD] = self._table[:, PAD] = 0
        for _ in range(rounds):
            counts = torch.zeros_like(self._table)
            for source, target in batches:
                cells = source[:, None] * tokens + target[..., None]
                counts.view(-1).index_add_(0, cells.flatten(), self._links(source, target).flatten())
            self._table = counts.div_(counts.sum(1, keepdim=True).clamp(min=1e-9))

    def loss(self, weights: Tensor, source: Tensor, target: Tensor) -> Tensor:
        """How badly attention [L, B, T, S] explains each target token as the translation of a source token, [B, T]."""
        return -((weights * self._links(source, target)).sum(-1) + 1e-3).log().mean(0)

    def _links(self, source: Tensor, target: Tensor) -> Tensor:
        """[B, T, S]: the chance that each source token is the one that a target token translates."""
        chances = self._table[source[:, None], target[..., None]]
        return chances / chances.sum(-1, keepdim=True).clamp(min=1e-20)
