"""Triton kernels for dilution attention.

A key's demand is a running sum over queries, so after one pass for the softmax's normaliser, a program owns
a block of keys and walks the queries. Its tiles are keys by queries. Only tiles on the diagonal are MASKED.
Logits stay in raw units, q·k, until the exponential. Rows past the last query have a normaliser of +inf,
and so demand nothing.
"""

import triton
import triton.language as tl

from heedful.kernels.dilution import reference
from heedful.kernels.fragments import add_tile
from heedful.kernels.tiles import (
    INTERPRETED,
    LOG2E,
    head_of,
    kernel,
    load_rows,
    matmul,
    scan,
    softmax_step,
    store_rows,
    triangle,
    unit,
)

EPS = tl.constexpr(reference.EPS)
TOGETHER = tl.constexpr(4)  # heads whose programs run side by side, so that their sums stay in the L2 cache
BOOST = tl.constexpr(2.0**14)  # shares lie in (0, 1]; this lifts the small ones into float16's normal range


@kernel
def normalise(
    Q: tl.tuple, K: tl.tuple, Lse: tl.tensor, Mean: tl.tuple, queries: int, past: int, scale: float,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's log normaliser in raw units and, for the backward pass, its Mean key under the softmax."""
    tiles = unit(queries + 127) // BM
    bh, m = tl.program_id(0) // tiles, (tiles - 1 - tl.program_id(0) % tiles) * BM  # the longest first
    b, h, rows, keys = bh // H, bh % H, m + tl.arange(0, BM), past + queries
    q = load_rows(head_of(Q, b, h), rows, queries, D)
    acc, top, mass = tl.zeros([BM, D], tl.float32), tl.full([BM], -1e30, tl.float32), tl.zeros([BM], tl.float32)
    diagonal, stop = tl.minimum(past + m, keys) // BN * BN, tl.minimum(past + m + BM, keys)
    share = tl.cdiv(stop, BN * tl.num_programs(1)) * BN  # a long cache may be split between programs
    low = tl.program_id(1) * share
    high = tl.minimum(low + share, stop)
    for MASKED in tl.static_range(2):
        for n in range(
            tl.maximum(low, diagonal) if MASKED else low, high if MASKED else tl.minimum(high, diagonal), BN
        ):
            key = n + tl.arange(0, BN)
            k = load_rows(head_of(K, b, h // GROUP), key, keys, D)
            s = matmul(q, tl.trans(k))
            if MASKED:
                s = tl.where(key[None, :] <= past + rows[:, None], s, float("-inf"))
            p, shrink, top, mass = softmax_step(s, top, mass, scale)
            if Mean is not None:
                acc = matmul(p, k, acc * shrink[:, None])
    lse = tl.where(rows < queries, top + tl.log(mass) / scale, float("inf"))
    tl.store(
        Lse + (tl.program_id(1) * (tl.num_programs(0) // tiles) + bh).to(tl.int64) * unit(queries + 127) + rows, lse
    )
    if Mean is not None:
        store_rows(head_of(Mean, b, h), rows, queries, acc / mass[:, None])


@triton.jit
def _block(keys: tl.tensor, BN: tl.constexpr) -> tl.tuple:
    """This program's head and first key. Within the heads that go TOGETHER, the longest walks come first."""
    blocks = tl.cdiv(keys, BN)
    first = tl.program_id(0) // (blocks * TOGETHER) * TOGETHER
    together, index = tl.minimum(tl.num_programs(0) // blocks - first, TOGETHER), tl.program_id(0) - first * blocks
    return first + index % together, index // together * BN


@triton.jit
def rows_seeing(
    n: tl.tensor, queries: int, past: int, BM: tl.constexpr, BN: tl.constexpr, MASKED: tl.constexpr
) -> tl.tuple:
    """The range of rows that see part of the keys from n on (MASKED), or all BN of them."""
    end = tl.cdiv(queries, BM) * BM
    clear = tl.minimum(tl.cdiv(tl.maximum(n + BN - past, 0), BM) * BM, end)
    if MASKED:
        return tl.maximum(n - past, 0) // BM * BM, clear
    else:  # noqa: RET505
        return clear, end


@triton.jit
def demand(
    k: tl.tensor, q: tl.tensor, lse: tl.tensor, key: tl.tensor, position: tl.tensor, scale: float, MASKED: tl.constexpr
) -> tl.tensor:
    """The plain softmax's weights p."""
    p = tl.exp2((matmul(k, tl.trans(q)) - lse[None, :]) * (scale * LOG2E))
    if MASKED:
        p = tl.where(key[:, None] <= position[None, :], p, 0.0)
    return p


@triton.jit
def _sums(x: tl.tensor, ones: tl.tensor, acc: tl.tensor, k: tl.tensor) -> tl.tensor:
    return scan(x, ones, acc, 3 if k.dtype == tl.float32 else 1)


@triton.jit
def dilute(p: tl.tensor, before: tl.tensor, earlier: tl.tensor, k: tl.tensor) -> tl.tensor:
    """1 / (c + EPS), given each key's demand `before` the tile. A row's own p is added unrounded."""
    total = _sums(p, earlier, (before + EPS)[:, None] + p, k)
    if INTERPRETED:
        return 1 / total
    else:  # noqa: RET505
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [total], tl.float32, True, 1)


@triton.jit
def _sum_keys(by_row: tl.tensor) -> tl.tensor:
    """Sum a queries-by-keys tile over its keys, on the tensor cores."""
    return tl.sum(matmul(by_row, tl.full([by_row.shape[1], 16], 1 / 16, tl.float32).to(by_row.dtype)), 1)


@kernel
def forward(
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, Lse: tl.tensor, History: tl.tensor, Before: tl.tensor,
    Acc: tl.tuple, Mass: tl.tensor, queries: int, past: int, scale: float,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Add this block's shares to each row's Acc and Mass, both times BOOST, and update History in place.

    Before[b, h, tile, key], if given, keeps the demand at the start of each tile for the backward pass,
    where subtracting from the total would cancel catastrophically.
    """
    bh, n = _block(past + queries, BN)
    b, h, key, keys = bh // H, bh % H, n + tl.arange(0, BN), past + queries
    k, v = load_rows(head_of(K, b, h // GROUP), key, keys, D), load_rows(head_of(V, b, h // GROUP), key, keys, D)
    by_row, earlier = bh.to(tl.int64) * unit(queries + 127), triangle(BM)
    History += bh.to(tl.int64) * keys + key
    carry = tl.load(History, key < keys, 0.0)
    for PART in tl.static_range(2):
        low, high = rows_seeing(n, queries, past, BM, BN, PART == 0)
        for m in range(low, high, BM):
            rows = tl.multiple_of(m, BM) + tl.arange(0, BM)
            q, lse = load_rows(head_of(Q, b, h), rows, queries, D), tl.load(Lse + by_row + rows)
            p = demand(k, q, lse, key, past + rows, scale, PART == 0)
            if Before is not None:
                tl.store(Before + (by_row + m) // BM * unit(keys + 127) + key, carry)
            share = p * dilute(p, carry, earlier, k)
            if k.dtype == tl.float16:
                share *= BOOST
            carry += tl.sum(p, 1)
            flipped = tl.trans(share.to(v.dtype))
            add_tile(Acc, b, h, m, matmul(flipped, v))
            tl.atomic_add(Mass + by_row + rows, _sum_keys(flipped), sem="relaxed")
    tl.store(History, carry, key < keys)


@kernel
def backward(
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, DOut: tl.tuple, Lse: tl.tensor, Norm: tl.tensor, Delta: tl.tensor,
    Before: tl.tensor, DHistory: tl.tensor, DQ: tl.tuple, DK: tl.tuple, DV: tl.tuple, Pull: tl.tensor,
    queries: int, past: int, scale: float,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Walk the rows backwards, since a demand's gradient sums over later queries. Norm is 1 / (mass + EPS).

    The logits' gradient is p·dp - p·Pull, where Pull sums p·dp over a row's keys. This applies the first term.
    """
    bh, n = _block(past + queries, BN)
    b, h, key, keys = bh // H, bh % H, n + tl.arange(0, BN), past + queries
    k, v = load_rows(head_of(K, b, h // GROUP), key, keys, D), load_rows(head_of(V, b, h // GROUP), key, keys, D)
    by_row, earlier = bh.to(tl.int64) * unit(queries + 127), triangle(BM)
    DHistory += bh.to(tl.int64) * keys + key
    carry = tl.load(DHistory, key < keys, 0.0)
    dk, dv = tl.zeros([BN, D], tl.float32), tl.zeros([BN, D], tl.float32)
    for MASKED in tl.static_range(2):
        low, high = rows_seeing(n, queries, past, BM, BN, MASKED)
        for step in range(BM, high - low + BM, BM):
            m = tl.multiple_of(high - step, BM)
            rows = m + tl.arange(0, BM)
            q, do = load_rows(head_of(Q, b, h), rows, queries, D), load_rows(head_of(DOut, b, h), rows, queries, D)
            p = demand(k, q, tl.load(Lse + by_row + rows), key, past + rows, scale, MASKED)
            inverse = dilute(p, tl.load(Before + (by_row + m) // BM * unit(keys + 127) + key), earlier, k)
            gain = inverse * tl.load(Norm + by_row + rows)[None, :]  # from p to the weight
            dv = matmul(p * gain, do, dv)
            direct = (matmul(v, tl.trans(do)) - tl.load(Delta + by_row + rows)[None, :]) * gain
            through = -direct * (p * inverse)  # the gradient of c
            pdp = p * _sums(through, tl.trans(earlier), direct + through + carry[:, None], k)
            carry += tl.sum(through, 1)
            dk = matmul(pdp, q, dk)
            flipped = tl.trans(pdp.to(k.dtype))
            add_tile(DQ, b, h, m, matmul(flipped, k))
            tl.atomic_add(Pull + by_row + rows, _sum_keys(flipped), sem="relaxed")
    tl.store(DHistory, carry, key < keys)
    store_rows(head_of(DK, b, h), key, keys, dk)
    store_rows(head_of(DV, b, h), key, keys, dv)


@kernel
def backward_pull(
    Q: tl.tuple, K: tl.tuple, Lse: tl.tensor, Pull: tl.tensor, DK: tl.tuple, Whole: tl.tuple,
    queries: int, past: int, scale: float,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """The Whole gradient of k is DK with the second term, which is known only once every block of keys has reported."""
    bh, n = _block(past + queries, BN)
    b, h, key, keys = bh // H, bh % H, n + tl.arange(0, BN), past + queries
    k, by_row = load_rows(head_of(K, b, h // GROUP), key, keys, D), bh.to(tl.int64) * unit(queries + 127)
    pulled = tl.zeros([BN, D], tl.float32)
    for MASKED in tl.static_range(2):
        low, high = rows_seeing(n, queries, past, BM, BN, MASKED)
        for m in range(low, high, BM):
            rows = tl.multiple_of(m, BM) + tl.arange(0, BM)
            q = load_rows(head_of(Q, b, h), rows, queries, D)
            p = demand(k, q, tl.load(Lse + by_row + rows), key, past + rows, scale, MASKED)
            pulled = matmul(p * tl.load(Pull + by_row + rows)[None, :], q, pulled)
    store_rows(head_of(Whole, b, h), key, keys, (load_rows(head_of(DK, b, h), key, keys, D) - pulled) * scale)
