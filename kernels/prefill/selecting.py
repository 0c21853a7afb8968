"""A chunk's selector, between the pages and the plain tensors that the selective operator takes."""

import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.decode.attention import PAGE
from heedful.kernels.decode.storage import Storage
from heedful.kernels.prefill.chunk import Chunk, locate
from heedful.kernels.tiles import kernel, tile_size


@kernel
def _join(
    NewQ: tl.tensor, NewK: tl.tensor, Q: tl.tensor, K: tl.tensor, Keys: tl.tensor, Where: tl.tuple, layer: int,
    queries: int, width: int, Q_STRIDE: tl.constexpr, ROWS: tl.constexpr, S: tl.constexpr, BS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes the slots of one page."""
    Pages, before, _, count = locate(Where, layer, width, ROWS)
    place, slot, d = tl.program_id(0), tl.arange(0, PAGE)[:, None], tl.arange(0, BS)[None, :]
    index = place.to(tl.int64) * PAGE + slot
    t = index - before
    cached, real, inside = (t < 0) & (d < S), (t >= 0) & (t < count) & (d < S), (t < queries) & (d < S)
    Keys += (tl.load(Pages + place, place * PAGE < before + count, 0).to(tl.int64) * S + d) * PAGE + slot
    k = tl.where(cached, tl.load(Keys, cached, 0.0), tl.load(NewK + t * S + d, real, 0.0))
    tl.store(Keys, k, real)
    tl.store(K + index * S + d, k, inside)
    tl.store(Q + t * S + d, tl.load(NewQ + t * Q_STRIDE + d, real, 0.0), inside & (t >= 0))


def join(q: Tensor, k: Tensor, past: int, storage: Storage, chunk: Chunk, layer: int) -> tuple[Tensor, Tensor]:
    """Store k [tokens, size]. Returns q [1, tokens, size], where padding casts no votes, and all the keys."""
    (tokens, size), (_, rows, width) = q.shape, chunk.table.shape
    queries, keys = q.new_empty(1, tokens, size), k.new_empty(1, past + tokens, size)
    _join[(triton.cdiv(past + tokens, PAGE.value),)](
        q, k.contiguous(), queries, keys, storage.selector_keys, tuple(chunk), layer, tokens, width,
        q.stride(0), rows, size, tile_size(size),
    )  # fmt: skip
    return queries, keys
