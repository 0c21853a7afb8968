"""Softmax attention for a chunk's queries, which reads the pages where they lie."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.decode.attention import PAGE
from heedful.kernels.decode.storage import Storage
from heedful.kernels.prefill.chunk import Chunk, locate, shape_of
from heedful.kernels.tiles import LOG2E, kernel, matmul


@kernel
def _attend(
    Q: tl.tensor, Out: tl.tensor, Cache: tl.tuple, Where: tl.tuple, layer: int, queries: int, width: int,
    H: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, ROWS: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    """An online softmax: first over the pages that the whole tile sees, then, with a mask, over the rest."""
    Pages, before, _, count = locate(Where, layer, width, ROWS)
    head, first = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * BM  # the longest walks start first
    t, slot, d = first + tl.arange(0, BM), tl.arange(0, PAGE), tl.arange(0, BD)
    at, inside = (t.to(tl.int64)[:, None] * H + head) * D + d[None, :], (t < queries)[:, None] & (d < D)[None, :]
    q, seen = tl.load(Q + at, inside, 0.0), before + tl.minimum(first + BM, count)
    top, mass, acc = tl.full([BM], -1e38, tl.float32), tl.zeros([BM], tl.float32), tl.zeros([BM, BD], tl.float32)
    whole = (before + tl.minimum(first, count - 1)) // PAGE
    for MASKED in tl.static_range(2):
        for place in range(whole * MASKED, tl.cdiv(seen, PAGE) if MASKED else whole):
            block, index = tl.load(Pages + place).to(tl.int64) * KV_HEADS + head // (H // KV_HEADS), slot + place * PAGE
            k = tl.load(Cache[0] + (block * D + d[:, None]) * PAGE + slot[None, :], (d < D)[:, None], 0.0)
            s, used = matmul(q, k) * (D**-0.5 * LOG2E), (d < D)[None, :]
            if MASKED:
                s = tl.where(index[None, :] <= before + tl.minimum(t, count - 1)[:, None], s, float("-inf"))
                used = used & (index < seen)[:, None]
            new_top = tl.maximum(top, tl.max(s, 1))
            p, shrink = tl.exp2(s - new_top[:, None]), tl.exp2(top - new_top)
            v = tl.load(Cache[1] + (block * PAGE + slot[:, None]) * D + d[None, :], used, 0.0)
            top, mass, acc = new_top, mass * shrink + tl.sum(p, 1), matmul(p, v, acc * shrink[:, None])
    tl.store(Out + at, acc / mass[:, None], inside)


def attend(q: Tensor, storage: Storage, chunk: Chunk, layer: int) -> Tensor:
    """The output for q [tokens, heads, head_dim], whose own keys are stored already."""
    out, shape = torch.empty_like(q), shape_of(storage, chunk)
    rows, stages = (64, 3) if q.itemsize == 2 else (32, 1)
    _attend[shape["H"], triton.cdiv(len(q), rows)](
        q, out, tuple(storage), tuple(chunk), layer, len(q), **shape, BM=rows, num_stages=stages
    )
    return out
