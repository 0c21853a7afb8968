"""How prefill sees the pool."""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful.kernels.decode.storage import PAGE
from heedful.model.paged.pool import Pool


class PagedSlots:
    """One layer of one row, as a `Pass` wants its cache: gathered for a chunk of a prompt, and written back."""

    def __init__(self, pool: Pool, layer: int, row: int, start: int, stop: int) -> None:
        self._storage, self._last_key = pool.storage, pool.last_keys[layer, row]
        self._before, self._size = pool.size(layer, row, start), pool.size(layer, row, stop)
        self._pool, self._entry, self._span = pool, (layer, row), (start, stop)
        self._operator = pool.config.operator(layer)

    @functools.cached_property
    def _pages(self) -> Tensor:
        return self._pool.table[self._entry][: math.ceil(self._size / PAGE)].long()

    @functools.cached_property
    def _new(self) -> tuple[Tensor, Tensor]:
        """The page and the slot of each of the chunk's tokens."""
        slots = torch.arange(self._before, self._size, device=self._pool.device)
        return self._pages[slots // PAGE], slots % PAGE

    @property
    def last_key(self) -> Tensor | None:
        return self._last_key[None, None]

    @last_key.setter
    def last_key(self, key: Tensor | None) -> None:
        if key is not None:
            self._last_key.copy_(key[0, 0])

    @property
    def history(self) -> Tensor | None:
        if self._operator == "softmax" or not self._before:
            return None
        history = self._channels(self._span[0])[self._pages].transpose(0, 1).flatten(1)[:, : self._before]
        return history if self._operator == "selective" else history[None]

    @history.setter
    def history(self, history: Tensor | None) -> None:
        if history is not None:
            paged = pad(history.view(-1, self._size), (0, -self._size % PAGE)).unflatten(1, (-1, PAGE))
            self._channels(self._span[1])[self._pages] = paged.transpose(0, 1)

    def append(self, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys, values, _, _, stamps, _ = self._storage
        page, slot = self._new
        keys[page, :, :, slot], values[page, :, slot] = k[0].transpose(0, 1), v[0].transpose(0, 1)
        stamps[page, slot] = positions.int()
        if not self._before:
            return k, v
        k, v = (  # [1, kv_heads, slots, head_dim], laid out slot by slot
            part.index_select(0, self._pages).permute(order).flatten(0, 1)[: self._size].transpose(0, 1)[None]
            for part, order in ((keys, (0, 3, 1, 2)), (values, (0, 2, 1, 3)))
        )
        return k, v

    def append_selector(self, k: Tensor) -> Tensor:
        keys, (page, slot) = self._storage.selector_keys, self._new
        keys[page, :, slot] = k[0]
        return keys.index_select(0, self._pages).mT.flatten(0, 1)[None, : self._size]

    def _channels(self, position: int) -> Tensor:
        """The history that the query at `position` reads."""
        selective = self._operator == "selective"
        first, count = (position % 2, 1) if selective else (0, self._pool.config.heads)
        return self._storage.history[:, first : first + count]
