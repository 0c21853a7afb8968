"""A converted model's votes in a decode step, in Triton.

A vote counts only from the next query on. So it is cast after the last layer, for all the layers in one launch.
"""

import triton.language as tl
from torch import Tensor

from heedful.kernels.decode.attention import PAGE, Batch
from heedful.kernels.decode.storage import Storage
from heedful.kernels.tiles import kernel, tile_size

PAGES_AT_ONCE = tl.constexpr(4)
SPLITS = 8


@kernel
def _vote(
    Q: tl.tensor, K: tl.tensor, Keys: tl.tensor, History: tl.tensor, Where: tl.tuple, width: int,
    ROWS: tl.constexpr, S: tl.constexpr, BS: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of one layer of one sequence take turns at its pages. The first also stores the new key."""
    Table, Rows, Positions, Sizes, _ = Where
    split, b, layer = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    own, d = layer * tl.num_programs(1) + b, tl.arange(0, BS)
    Pages, size = Table + (layer * ROWS + tl.load(Rows + b)) * width, tl.load(Sizes + own).to(tl.int32)
    q, channel = tl.load(Q + own * S + d, d < S, 0.0).to(tl.float32) * S**-0.5, tl.load(Positions + b) % 2
    if split == 0:
        last = tl.load(Pages + (size - 1) // PAGE).to(tl.int64)
        tl.store(Keys + (last * S + d) * PAGE + (size - 1) % PAGE, tl.load(K + own * S + d, d < S), d < S)
    slot = tl.arange(0, PAGE)[None, :]
    for first in range(split * PAGES_AT_ONCE, tl.cdiv(size, PAGE), tl.num_programs(0) * PAGES_AT_ONCE):
        place = first + tl.arange(0, PAGES_AT_ONCE)[:, None]
        there, index = place * PAGE < size, place * PAGE + slot
        page = tl.load(Pages + place, there, 0).to(tl.int64)
        Rest = Keys + (page[:, None, :] * S + d[None, :, None]) * PAGE + slot[:, None, :]
        k = tl.load(Rest, there[:, None, :] & (d < S)[None, :, None], 0.0).to(tl.float32)
        votes = tl.where((index > 0) & (index < size - 1), tl.maximum(tl.sum(k * q[None, :, None], 1), 0.0), 0.0)
        f = tl.load(History + (page * 2 + channel) * PAGE + slot, there)
        tl.store(History + (page * 2 + 1 - channel) * PAGE + slot, f + votes, there)


def vote(q: Tensor, k: Tensor, storage: Storage, batch: Batch) -> None:
    """For the selectors' q and k [layers, batch, size]: store the keys, and add the votes to the history."""
    (layers, sequences, size), (_, rows, width) = q.shape, batch.table.shape
    _vote[SPLITS, sequences, layers](
        q.contiguous(), k.contiguous(), storage.selector_keys, storage.history, tuple(batch), width,
        rows, size, tile_size(size),
    )  # fmt: skip
