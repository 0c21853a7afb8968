"""The steps of the selective backward pass. Each is for a block of keys and the rows from `low` to `high`.

Tiles are keys by queries. Bias and DBias are scratch that holds those tiles one after another. Other programs
write it, so it is read past the L1 cache.
"""

import triton
import triton.language as tl

from heedful.kernels.fragments import add_tile, pack, tile_at, unpack
from heedful.kernels.selective.votes import as_bias, cast_votes, on_edge, running_sums
from heedful.kernels.tiles import LOG2E, add_rows, head_of, load_rows, matmul, triangle, unit


@triton.jit
def _spot(Scratch: tl.tensor, row: tl.tensor, BM: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    return tile_at(Scratch, row // BM * BN, BN, BM)


@triton.jit
def write_bias(
    Voter: tl.tuple, Bias: tl.tensor, DBias: tl.tensor, b: tl.tensor, key: tl.tensor, history: tl.tensor,
    low: tl.tensor, high: tl.tensor, queries: int, past: int, scale: float, cutoff: tl.tensor, fade: float,
    pressure: float, DS: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    """Bias holds F and every mask. DBias, which will sum -dF, starts at the memory loss's share."""
    BN: tl.constexpr = key.shape[0]
    k, earlier = load_rows(head_of(Voter[1], b, 0), key, past + queries, DS), triangle(BM)
    first, last, history = tl.min(key, 0), tl.max(key, 0), history / scale
    for m in range(low, high, BM):
        rows, edge = m + tl.arange(0, BM), on_edge(first, last, m, BM, past, queries)
        votes = cast_votes(k, load_rows(head_of(Voter[0], b, 0), rows, queries, DS), key, rows, past, queries, edge)
        f = running_sums(votes, earlier, history, k) * scale
        if edge:
            f = tl.where(key[:, None] <= tl.where(rows < queries, past + rows, -1)[None, :], f, float("inf"))
        history += tl.sum(votes, 1)
        tl.store(_spot(Bias, m - low, BM, BN), pack(as_bias(f, cutoff)))
        tl.store(_spot(DBias, m - low, BM, BN), pack(tl.where(f < fade, pressure, 0.0)))


@triton.jit
def head_back(
    Inputs: tl.tuple, Grads: tl.tuple, Bias: tl.tensor, DBias: tl.tensor, b: tl.tensor, h: tl.tensor, key: tl.tensor,
    low: tl.tensor, high: tl.tensor, queries: int, past: int, scale: float, cutoff: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Flash attention's backward pass in one head, which adds to DBias too. The sums of dq still lack `scale`.

    Without DBias the keys are quiet: Bias is then a number for each, and the result is each one's sum of dF.
    """
    BN: tl.constexpr = key.shape[0]
    Q, K, V, DOut, Lse, Delta = Inputs
    keys, by_row = past + queries, (b.to(tl.int64) * H + h) * unit(queries + 127)
    k, v = load_rows(head_of(K, b, h // GROUP), key, keys, D), load_rows(head_of(V, b, h // GROUP), key, keys, D)
    dk, dv, df = tl.zeros([BN, D], tl.float32), tl.zeros([BN, D], tl.float32), tl.zeros([BN], tl.float32)
    ahead = Bias if DBias is None else tl.load(_spot(Bias, 0, BM, BN), cache_modifier=".cg")
    for m in range(low, high, BM):
        rows = tl.multiple_of(m, BM) + tl.arange(0, BM)
        q, do = load_rows(head_of(Q, b, h), rows, queries, D), load_rows(head_of(DOut, b, h), rows, queries, D)
        s = matmul(k, tl.trans(q)) * (scale * LOG2E) + (ahead[:, None] if DBias is None else unpack(ahead, BN, BM))
        if DBias is not None:  # Triton prefetches a matmul's operands, but not this
            ahead = tl.load(_spot(Bias, tl.minimum(m + BM, high - 1) - low, BM, BN), cache_modifier=".cg")
        s -= tl.load(Lse + by_row + rows)[None, :]
        if cutoff is not None:  # an F within rounding of it may have kept its key out of the normaliser
            s = tl.minimum(s, 0.0)
        p = tl.exp2(s)
        dv = matmul(p, do, dv)
        dl = p * (matmul(v, tl.trans(do)) - tl.load(Delta + by_row + rows)[None, :])
        if DBias is None:
            df -= tl.sum(dl, 1)
        else:
            tl.atomic_add(_spot(DBias, m - low, BM, BN), pack(dl), sem="relaxed")
        dl = dl.to(q.dtype)
        dk = matmul(dl, q, dk)
        add_tile(Grads[0], b, h, m, matmul(tl.trans(dl), k))
    add_rows(head_of(Grads[1], b, h // GROUP), key, keys, dk * scale)
    add_rows(head_of(Grads[2], b, h // GROUP), key, keys, dv)
    return df


@triton.jit
def votes_back(
    Voter: tl.tuple, DVoter: tl.tuple, DBias: tl.tensor, b: tl.tensor, key: tl.tensor, carry: tl.tensor,
    low: tl.tensor, high: tl.tensor, queries: int, past: int, scale: float, DS: tl.constexpr, BM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A vote's gradient is the sum of dF over later queries: `carry`, and DBias if given. Returns the whole sum."""
    BN: tl.constexpr = key.shape[0]
    k, later = load_rows(head_of(Voter[1], b, 0), key, past + queries, DS), tl.trans(triangle(BM))
    first, last, dk = tl.min(key, 0), tl.max(key, 0), tl.zeros([BN, DS], tl.float32)
    for done in range(0, high - low, BM):
        m = (high - 1 - done) // BM * BM
        rows, edge = m + tl.arange(0, BM), on_edge(first, last, m, BM, past, queries)
        q, sums = load_rows(head_of(Voter[0], b, 0), rows, queries, DS), carry[:, None]
        if DBias is not None:
            df = -unpack(tl.load(_spot(DBias, m - low, BM, BN), cache_modifier=".cg"), BN, BM)
            sums = running_sums(df, later, carry, k)
            carry += tl.sum(df, 1)
        ds = tl.where(cast_votes(k, q, key, rows, past, queries, edge) > 0, sums, 0.0).to(q.dtype)
        dk = matmul(ds, q, dk)
        add_tile(DVoter[0], b, 0, m, matmul(tl.trans(ds), k))
    add_rows(head_of(DVoter[1], b, 0), key, past + queries, dk * scale)
    return carry
