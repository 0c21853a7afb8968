"""What a language model keeps of a sequence in order to continue it."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor


class LayerCache:
    """One layer's slots. Each holds a key, its value, its history and its original position.

    Slots stay in the order of their positions, and position 0, which gets no votes, is never evicted.
    """

    def __init__(self, bound: float, max_length: int) -> None:
        self.bound = bound  # a key whose history passes this is dead to every future query
        self.max_length = max_length
        self.size = 0  # slots in use
        self.history: Tensor | None = None  # selective: [batch, size]; dilution: [batch, heads, size]
        self.last_key: Tensor | None = None  # for key shift: [batch, 1, kv_heads, head_dim], as projected
        self._kv = torch.empty(0, 0, 0, 0, 0)  # [2, batch, kv_heads, capacity, head_dim]
        self._positions = torch.empty(0, dtype=torch.int64)  # [capacity]
        self._selector_keys: Tensor | None = None  # [batch, size, selector size]: so narrow that it is simply rejoined

    @property
    def positions(self) -> Tensor:
        return self._positions[: self.size]

    def append(self, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Store k and v [batch, kv_heads, length, head_dim], and return all the keys and values."""
        start, stop = self.size, self.size + k.shape[2]
        if stop > len(self._positions):
            self._move(slice(start), stop, k)
        self._kv[0, :, :, start:stop], self._kv[1, :, :, start:stop] = k, v
        self._positions[start:stop], self.size = positions, stop
        return self._kv[0, :, :, :stop], self._kv[1, :, :, :stop]

    def append_selector(self, k: Tensor) -> Tensor:
        self._selector_keys = k.clone() if self._selector_keys is None else torch.cat([self._selector_keys, k], 1)
        return self._selector_keys

    def alive(self) -> Tensor:
        if self.history is None or self.bound == torch.inf:
            return self._positions.new_full((self._kv.shape[1],), self.size)
        return (~(self.history > self.bound)).sum(1)

    def evict(self) -> None:
        """Free the slots that are dead in every row of the batch."""
        if self.history is None or self.bound == torch.inf:
            return
        live = (~(self.history > self.bound).all(0)).nonzero()[:, 0]
        if len(live) < self.size:
            self._move(live, len(live), self._kv[0])
            self.history, self.size = self.history[:, live], len(live)
            if self._selector_keys is not None:
                self._selector_keys = self._selector_keys[:, live]

    def _move(self, slots: Tensor | slice, needed: int, like: Tensor) -> None:
        """Carry `slots` over to new storage with room for `needed`, and for some growth."""
        capacity = min(needed + needed // 4 + 64, self.max_length)
        kv = like.new_empty(2, *like.shape[:2], capacity, like.shape[3])
        positions = like.new_empty(capacity, dtype=torch.int64)
        if self.size:
            kept = self._positions[slots]
            kv[:, :, :, : len(kept)], positions[: len(kept)] = self._kv[:, :, :, slots], kept
        self._kv, self._positions = kv, positions


class Cache:
    """Made by `LanguageModel.new_cache`, and filled by calling the model with it."""

    def __init__(self, bounds: Sequence[float], max_length: int) -> None:
        self.layers = [LayerCache(bound, max_length) for bound in bounds]
        self.max_length = max_length  # the bounds hold up to here
        self.length = 0  # tokens seen

    def evict(self) -> None:
        """Drop the selective keys that no later query can attend to. On a GPU this waits for the device."""
        for layer in self.layers:
            layer.evict()

    def branch(self) -> "Cache":
        """A cache that goes on from here and copies nothing. It is spoilt once this one or another branch is fed."""
        branch = copy.copy(self)
        branch.layers = [copy.copy(layer) for layer in self.layers]
        return branch

    def alive(self) -> Tensor:
        """[layers, batch]: how many keys are within the bound. Unlike `evict`, this never waits for the device."""
        return torch.stack([layer.alive() for layer in self.layers])

    @property
    def kept(self) -> float:
        """The share of (layer, token) entries still held."""
        return sum(layer.size for layer in self.layers) / (len(self.layers) * self.length) if self.length else 1.0
