"""The host's plan for a decode step in PyTorch: sequences of similar length, padded to a rectangle of slots.

On a CPU such a step is mostly the cost of making calls. So the indices are worked out in NumPy, and at once for
all the layers that hold equally many keys.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heedful.kernels.decode.storage import PAGE, Storage

SLACK = 16  # pages of padding that cost as much as another slab's calls
ROOM = 512  # pages in a slab of several sequences, so that its indices and logits stay in the cache

Integers = NDArray[np.int64]


class Slab(NamedTuple):
    """Some sequences in one layer. `slots` is `pages` × PAGE."""

    members: Tensor | None  # their places in the batch, or None for all of it
    unused: Tensor  # [members, 1, slots]
    newest: Tensor  # [members, 1]: the new token's slot
    pages: Tensor  # [members, pages], padded with the null page
    key_rows: Tensor  # [members, heads, pages, 1]: of the keys as a table, the first of a page's head_dim rows
    value_rows: Tensor  # [members, 1, slots]: of the values as a table, each slot's row for key head 0


def plan(table: Integers, sizes: Integers, storage: Storage) -> list[list[Slab]]:
    """By layer. table: [layers, batch, pages]; sizes: [layers, batch], the slots in use with the new token's."""
    alike = defaultdict(list)
    for layer, row in enumerate(sizes):
        alike[row.tobytes()].append(layer)
    slabs: list[list[Slab]] = [[] for _ in sizes]
    for layers in alike.values():
        for members in _similar(-(-sizes[layers[0]] // PAGE)):
            found = _slabs(table[layers], sizes[layers[0]], members, storage)
            for layer, slab in zip(layers, found, strict=True):
                slabs[layer].append(slab)
    return slabs


def places(page: Tensor, slot: Tensor, storage: Storage) -> tuple[Tensor, Tensor]:
    """For slots [..., 1], where each number of a key and of a value lies, for `put_`: [..., kv_heads, head_dim]."""
    _, kv_heads, head_dim, _ = storage.keys.shape
    heads, channels = torch.arange(kv_heads, device=page.device), torch.arange(head_dim, device=page.device)
    first, slot = ((page * kv_heads + heads) * (head_dim * PAGE))[..., None], slot[..., None]
    return first + slot + channels * PAGE, first + slot * head_dim + channels


def _similar(counts: Integers) -> list[list[int]]:
    """The batch in groups, each of which wastes little when it is padded to its longest."""
    groups: list[list[int]] = []
    longest = wasted = 0
    for member, count in sorted(enumerate(counts.tolist()), key=lambda entry: -entry[1]):
        wasted += longest - count
        if not groups or wasted > SLACK or (len(groups[-1]) + 1) * longest > ROOM:
            groups.append([])
            longest, wasted = count, 0
        groups[-1].append(member)
    return [sorted(group) for group in groups]


def _slabs(table: Integers, sizes: Integers, members: list[int], storage: Storage) -> list[Slab]:
    (_, kv_heads, head_dim, _), heads, device = storage.keys.shape, storage.logits.shape[1], storage.keys.device
    size = sizes[members, None]
    slots = np.arange(-(-size.max() // PAGE) * PAGE)
    unused = slots >= size
    pages = table[:, members, : len(slots) // PAGE] * ~unused[:, ::PAGE]
    key_rows = (pages[:, :, None] * kv_heads + np.arange(heads)[:, None] // (heads // kv_heads)) * head_dim
    value_rows = (pages[..., None] * (kv_heads * PAGE) + np.arange(PAGE)).reshape(*pages.shape[:2], -1)
    value_rows = np.where(unused, value_rows[..., :1], value_rows)  # an unused slot may hold NaN, so read the first
    parts = np.array(members), unused[:, None], size - 1, pages, key_rows[..., None], value_rows[:, :, None]
    chosen, *tensors = (torch.from_numpy(np.ascontiguousarray(part)).to(device) for part in parts)
    some = chosen if len(members) < len(sizes) else None
    return [Slab(some, tensors[0], tensors[1], *own) for own in zip(*tensors[2:], strict=True)]
