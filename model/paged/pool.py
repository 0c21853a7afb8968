"""The paged cache from which an engine serves: one pool of pages for every layer of every sequence.

The pool holds tensors and moves data. Who gets which page is the engine's decision, and arrives through `assign`.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from heedful.kernels import inputs
from heedful.kernels.decode.plain import softmax
from heedful.kernels.decode.storage import PAGE, Listing, Storage
from heedful.kernels.dilution.reference import EPS
from heedful.kernels.selective.bound import margin
from heedful.model.devices import upload
from heedful.model.lm import LanguageModel

COPIED_AT_ONCE = 16  # pages, through a buffer that stays in the processor's cache


def new_storage(model: LanguageModel, pages: int, device: torch.device) -> Storage:
    """Uninitialised, so a CPU commits memory only as pages are first used."""
    config = model.config
    channels = max({"softmax": 1, "selective": 2, "dilution": config.heads}[name] for name in config.operators)
    logits, selector_size = (0, config.selector.size) if config.selector else (PAGE, 0)
    return Storage(
        torch.empty(pages, config.key_heads, config.head_dim, PAGE, dtype=model.dtype, device=device),
        torch.empty(pages, config.key_heads, PAGE, config.head_dim, dtype=model.dtype, device=device),
        torch.empty(pages, channels, PAGE, dtype=torch.float32, device=device),
        torch.empty(pages, config.heads, logits, dtype=torch.float32, device=device),
        torch.empty(pages, PAGE, dtype=torch.int32, device=device),
        torch.empty(pages, selector_size, PAGE, dtype=model.dtype, device=device),
    )


def page_bytes(model: LanguageModel) -> int:
    return sum(part.nbytes for part in new_storage(model, 1, torch.device("meta")))


class Pool:
    """Pages 1 to `pages`, for sequences in rows 1 to `rows`. Row 0, on page 0, pads a batch."""

    def __init__(self, model: LanguageModel, pages: int, rows: int, max_length: int, bounds: Sequence[float]) -> None:
        self.config, self.device, self.bounds = model.config, model.device, bounds
        self.storage = new_storage(model, pages + 1, self.device)
        shape = self.config.layers, rows + 1
        self.last_keys = self.storage.keys.new_zeros(*shape, self.config.key_heads, self.config.head_dim)
        heads = self.config.heads if self.config.selector else 0  # from these, `gaze` makes the logits that it lacks
        self.last_queries = self.storage.keys.new_zeros(*shape, heads, self.config.head_dim)
        self._bounds, self._margin = torch.tensor(bounds, device=self.device), margin(max_length, model.dtype)
        self._reach = model.reaches()
        # The host's copies. On a CPU the tensors share their memory.
        self._table = np.zeros((*shape, min(pages, math.ceil(max_length / PAGE))), np.int32)
        self._evicted = np.zeros(shape, np.int64)
        self.table, self.evicted = (torch.from_numpy(part).to(self.device) for part in (self._table, self._evicted))

    def assign(self, entries: Sequence[tuple[int, int, int, list[int]]]) -> None:
        """Enter runs of pages into the table, each as (layer, row, first place, pages). A later one wins."""
        if entries:
            for layer, row, first, pages in entries:
                self._table[layer, row, first : first + len(pages)] = pages
            if self.table.is_cuda:
                *starts, counts = np.array([(*entry[:3], len(entry[3])) for entry in entries]).T
                firsts = np.ravel_multi_index(starts, self._table.shape) - (counts.cumsum() - counts)
                places = np.repeat(firsts, counts) + np.arange(counts.sum())
                where, what = upload(np.stack([places, self._table.take(places)]), self.device)
                self.table.put_(where, what.int())

    def begin(self, row: int) -> None:
        """Make a row ready for a new sequence."""
        self._evicted[:, row] = 0
        self.evicted[:, row].zero_()
        self.last_keys[:, row].zero_()

    def resume(self, row: int, evicted: list[int], last_keys: Tensor) -> None:
        """Make a row go on from where another once stood, given what the pages themselves don't hold."""
        self._evicted[:, row] = evicted
        self.evicted[:, row], self.last_keys[:, row] = upload(evicted, self.device), last_keys

    def copy(self, pairs: ArrayLike) -> None:
        """Copy whole pages, given as pairs [n, 2]: from and to."""
        pages = upload(pairs, self.device)
        for part in self.storage.lasting:
            if inputs.backend(self.device) == "triton":
                from heedful.kernels.prefill.copying import copy_pages

                copy_pages(part, pages)
            else:
                for some in pages.split(COPIED_AT_ONCE):
                    part.index_copy_(0, some[:, 1], part.index_select(0, some[:, 0]))

    def size(self, layer: int, row: int, length: int) -> int:
        """The slots in use once the row has seen `length` tokens."""
        return length - int(self._evicted[layer, row])

    def listing(self, layers: ArrayLike, rows: ArrayLike, lengths: ArrayLike) -> Listing:
        """A group for each (layer, row, tokens seen), broadcast against each other."""
        layers, rows, lengths = (part.ravel() for part in np.broadcast_arrays(layers, rows, lengths))
        sizes = lengths - self._evicted[layers, rows]
        counts = -(-sizes // PAGE)
        group = np.repeat(np.arange(len(sizes)), counts)
        place = np.arange(len(group)) - (counts.cumsum() - counts)[group]
        columns = np.stack([self._table[layers[group], rows[group], place], group, place * PAGE, sizes[group]])
        pages, owner, first, size = upload(columns, self.device)
        slots = first[:, None] + torch.arange(PAGE, device=self.device)
        return Listing(len(sizes), pages, owner, slots, slots < size[:, None])

    def evict(self, rows: Sequence[int], lengths: Sequence[int]) -> list[list[int]]:
        """Drop the dead keys, filling their holes from the tail. Returns each row's evicted count by layer.

        The counts decide which pages come free, so this waits for the device.
        """
        layers = np.flatnonzero(np.isfinite(self.bounds))
        by_row, by_length = np.array(rows)[:, None], np.array(lengths)[:, None]
        listing = self.listing(layers, by_row, by_length)
        by_group = np.broadcast_arrays(layers, by_length % 2, self._table[layers, by_row, 0])
        live = self._live(listing, *upload(np.reshape(by_group, (3, -1)), self.device)[:, listing.group])
        sizes = listing.group.new_zeros(listing.groups).index_add_(0, listing.group, live.sum(1))
        stays = listing.slots < sizes[listing.group, None]
        # A group has as many holes as keys to move, and both lists go group by group, so they pair up.
        hole, hole_slot = (stays & ~live).nonzero(as_tuple=True)
        mover, mover_slot = (live & ~stays).nonzero(as_tuple=True)
        to, source = listing.pages[hole], listing.pages[mover]
        for part in self.storage.lasting:
            slots = part.mT if part is self.storage.values else part
            slots[to, ..., hole_slot] = slots[source, ..., mover_slot]
        self._evicted[layers, by_row] = by_length - sizes.cpu().numpy().reshape(len(rows), -1)
        self.evicted.copy_(torch.from_numpy(self._evicted))
        evicted: list[list[int]] = self._evicted[:, rows].T.tolist()
        return evicted

    def _live(self, listing: Listing, layer: Tensor, channel: Tensor, first_page: Tensor) -> Tensor:
        """Which slots [n, PAGE] some later query could still attend to. The other arguments are by page.

        Position 0 gets no votes either, so a row's normaliser is also at least exp(L[i,0]). That gives each key a gap
        of its own, its distance from key 0 times the queries' gain. Few keys lie between that bound and the layer's.
        """
        f, keys = self.storage.history[listing.pages, channel], self.storage.keys
        live = listing.used & ~(f > self._bounds[layer, None])
        page, slot = (live & (f > self._margin)).nonzero(as_tuple=True)
        distance = (keys[listing.pages[page], :, :, slot].float() - keys[first_page[page], :, :, 0]).norm(dim=-1)
        live[page, slot] = ~(f[page, slot] > (distance * self._reach[layer[page]]).amax(1) + self._margin)
        return live

    def gaze(self, row: int, position: int) -> Tensor:
        """The weights of a watched row's latest query by original position, averaged over layers and heads."""
        layers, heads = self.config.layers, self.config.heads
        listing = self.listing(np.arange(layers), row, position + 1)
        scores, history = self.storage.logits[listing.pages], self.storage.history[listing.pages]
        if selector := self.config.selector:
            q = self.last_queries[listing.group, row].unflatten(1, (self.config.key_heads, -1)).float()
            scores = (q @ self.storage.keys[listing.pages].float()).flatten(1, 2) * self.config.head_dim**-0.5
            history = history.masked_fill(history > selector.cutoff, torch.inf)
        for name in set(self.config.operators) - {"softmax"}:
            f = history[:, position % 2, None] if name == "selective" else (history[:, :heads] + EPS).log()
            applies = upload([self.config.operator(layer) == name for layer in range(layers)], self.device)
            scores = torch.where(applies[listing.group, None, None], scores - f, scores)
        weights, places = (
            softmax(scores, listing).mean(1) / layers,
            self.storage.positions[listing.pages] * listing.used,
        )
        return weights.new_zeros(position + 1).index_add_(0, places.flatten(), weights.flatten())
