"""Tokenised pairs, kept on the training device and served in batches of similar length."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from heedful.model.translation.vocabulary import PAD

Encoded = tuple[list[int], list[int]]


class Batches:
    """A batch holds about `tokens` tokens a side, padding included, and depends on the seed and the step alone."""

    def __init__(self, pairs: Sequence[Encoded], tokens: int, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device
        self._lengths = np.array([max(map(len, pair)) for pair in pairs])
        table = np.full((2, len(pairs), self._lengths.max()), PAD, np.int32)
        for row, (source, target) in enumerate(pairs):
            table[0, row, : len(source)], table[1, row, : len(target)] = source, target
        self._table = torch.from_numpy(table).to(device)

        self._spans: list[tuple[int, int, int]] = []  # start, stop and width, in order of length
        start, lengths = 0, np.sort(self._lengths).tolist()
        for stop, width in enumerate(lengths, 1):
            if stop == len(lengths) or (stop + 1 - start) * lengths[stop] > tokens:
                self._spans.append((start, stop, width))
                start = stop
        self._shuffle(0)

    def __len__(self) -> int:
        """The steps in an epoch."""
        return len(self._spans)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self.at, range(len(self)))

    def at(self, step: int) -> tuple[Tensor, Tensor]:
        """Source and target tokens, both [B, width] and padded on the right."""
        epoch, place = divmod(step, len(self))
        if epoch != self._epoch:
            self._shuffle(epoch)
        start, stop, width = self._spans[self._turns[place]]
        source, target = self._table[:, self._rows[start:stop], :width].long()
        return source, target

    def _shuffle(self, epoch: int) -> None:
        rng = np.random.default_rng([self._seed, epoch])
        self._rows = torch.from_numpy(np.argsort(self._lengths + rng.random(len(self._lengths)))).to(self._device)
        self._epoch, self._turns = epoch, rng.permutation(len(self))
