"""`bound.extremes` and `bound.death_limit` in Triton: one pass over q and k, and one small launch."""

import math

import torch
import triton.language as tl
from torch import Tensor

from heedful.kernels.selective.bound import margin
from heedful.kernels.tiles import PAD, head_and_block, head_of, kernel, load_rows, round_up, strided, tile_size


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


@kernel
def find_limit(
    Found: tl.tensor, Limit: tl.tensor, scale: float, slack: float, most: float, H: tl.constexpr, BH: tl.constexpr
) -> None:
    Found += tl.program_id(0) * H + tl.minimum(tl.arange(0, BH), H - 1)
    part = tl.num_programs(0) * H
    gaps = tl.load(Found) * tl.load(Found + part) + tl.load(Found + 2 * part)
    limit = tl.max(tl.where(gaps >= 0, gaps, float("inf")), 0) * scale + slack  # after a NaN, no key is dead
    tl.store(Limit + tl.program_id(0), tl.minimum(limit, most))


def death_limit(found: Tensor, scale: float, length: int, dtype: torch.dtype, cutoff: float | None = None) -> Tensor:
    _, batch, heads = found.shape
    limit, most = found.new_empty(batch), math.inf if cutoff is None else cutoff
    find_limit[(batch,)](found, limit, scale, margin(length, dtype), most, heads, tile_size(heads), num_warps=1)
    return limit
