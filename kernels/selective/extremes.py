"""`bound.extremes` in Triton: one pass over q and k."""

import triton.language as tl
from torch import Tensor

from heedful.kernels.tiles import PAD, head_and_block, head_of, kernel, load_rows, round_up, strided


@kernel
def find_extremes(
    Q: tl.tuple, K: tl.tuple, History: tl.tensor, Out: tl.tensor, queries: int, past: int,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    bh, n = head_and_block(past + queries)
    key, keys = n + tl.arange(0, BN), past + queries
    b, ks = bh // H, head_of(K, bh // H, bh % H // GROUP)
    q = load_rows(head_of(Q, b, bh % H), tl.maximum(key - past, 0), queries, D).to(tl.float32)
    k, first = load_rows(ks, key, keys, D).to(tl.float32), tl.load(ks[0] + tl.arange(0, D)).to(tl.float32)
    floor = tl.sum(q * k, 1)
    if tl.load(History + b.to(tl.int64) * keys) == 0:
        floor = tl.maximum(floor, tl.sum(q * first[None, :], 1))
    found = tl.sqrt(tl.sum(q * q, 1)), tl.sqrt(tl.sum(k * k, 1)), tl.where(key >= past, -floor, 0.0)
    for i in tl.static_range(3):
        tl.atomic_max(Out + i * (tl.num_programs(0) // tl.cdiv(keys, BN)) + bh, tl.max(found[i], 0), sem="relaxed")


def extremes(q: Tensor, k: Tensor, history: Tensor) -> Tensor:
    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    out = history.new_zeros(3, batch, heads)
    find_extremes[(batch * heads * round_up(keys) // PAD,)](
        strided(q), strided(k), history, out, queries, keys - queries, heads, heads // kv_heads, head_dim,
        PAD, num_warps=8,
    )  # fmt: skip
    return out
