"""Triton kernels for the heads: flash attention over each chunk's list of keys, with -F as a bias.

The terms are those of `votes.py`. The bias holds every mask, so these kernels know of none.
"""

import triton
import triton.language as tl

from heedful.kernels.selective.scratch import pack, tile_at, unpack
from heedful.kernels.selective.votes import chunk_rows
from heedful.kernels.tiles import LOG2E, add_rows, head_of, kernel, load_rows, matmul, softmax_step, store_rows, unit


@triton.jit
def _absorb(state: tl.tuple, q: tl.tensor, k: tl.tensor, v: tl.tensor, bias: tl.tensor, scale: float) -> tl.tuple:
    acc, top, mass = state
    p, shrink, top, mass = softmax_step(matmul(q, tl.trans(k), bias), top, mass, scale)
    return matmul(p, v, acc * shrink[:, None]), top, mass


@triton.jit
def _finish(state: tl.tuple, Out: tl.tuple, Lse: tl.tuple, rows: tl.tensor, count: int, scale: float) -> None:
    acc, top, mass = state
    mass = tl.maximum(mass, 1.0)  # less only in a split where the row sees no key
    store_rows(Out, rows, count, acc / mass[:, None])
    tl.store(Lse[0] + rows, tl.where(rows < count, top + tl.log(mass) / scale, float("inf")))


@kernel
def forward(
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, Keys: tl.tensor, Old: tl.tensor, Bias: tl.tensor,
    Out: tl.tuple, Lse: tl.tuple,
    queries: int, past: int, first: int, chunk: int, chunks: int, width: int, scale: float,
    H: tl.constexpr, GROUP: tl.constexpr, PAIR: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a block of rows, in one head or in a PAIR that shares each load of the bias.

    Out and Lse begin at the span's first row. If the list is split between programs, their batch is batch × splits.
    """
    bh = tl.program_id(0) * (2 if PAIR else 1)
    b, h = bh // H, bh % H
    row = (tl.num_programs(1) - 1 - tl.program_id(1)) * BM  # the longest first
    chunk, width, keys = unit(chunk), unit(width), past + queries
    bc, m, rows = b.to(tl.int64) * chunks + row // chunk, row % chunk, first + row + tl.arange(0, BM)
    Keys += bc * width
    Bias += bc * chunk * width

    one = tl.zeros([BM, D], tl.float32), tl.full([BM], -1e30, tl.float32), tl.zeros([BM], tl.float32)
    two = one
    q = load_rows(head_of(Q, b, h), rows, queries, D)
    if PAIR:
        q2 = load_rows(head_of(Q, b, h + 1), rows, queries, D)
    stop = tl.load(Old + bc) + m + BM
    share = tl.cdiv(stop, BN * tl.num_programs(2)) * BN
    start = tl.program_id(2) * share
    # Triton prefetches a matmul's operands, but not its addend.
    ahead = tl.load(tile_at(Bias, m, tl.minimum(start, width - BN), width, BM, BN))
    for n in range(start, tl.minimum(start + share, stop), BN):
        key = tl.load(Keys + n + tl.arange(0, BN))
        bias = unpack(ahead, BM, BN)
        ahead = tl.load(tile_at(Bias, m, tl.minimum(n + BN, width - BN), width, BM, BN))
        k, v = load_rows(head_of(K, b, h // GROUP), key, keys, D), load_rows(head_of(V, b, h // GROUP), key, keys, D)
        one = _absorb(one, q, k, v, bias, scale)
        if PAIR:
            if GROUP % 2:
                k = load_rows(head_of(K, b, (h + 1) // GROUP), key, keys, D)
                v = load_rows(head_of(V, b, (h + 1) // GROUP), key, keys, D)
            two = _absorb(two, q2, k, v, bias, scale)
    part = b * tl.num_programs(2) + tl.program_id(2)
    _finish(one, head_of(Out, part, h), head_of(Lse, part, h), rows - first, queries - first, scale)
    if PAIR:
        _finish(two, head_of(Out, part, h + 1), head_of(Lse, part, h + 1), rows - first, queries - first, scale)


@kernel
def backward(
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, DOut: tl.tuple, Lse: tl.tensor, Delta: tl.tensor,
    Keys: tl.tensor, Old: tl.tensor, Bias: tl.tensor, DBias: tl.tensor, DQ: tl.tuple, DK: tl.tuple, DV: tl.tuple,
    queries: int, past: int, first: int, chunk: int, chunks: int, width: int, scale: float,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a block of one chunk's slots in one head. DBias gains the logits' gradient from every head."""
    h, n, bc = tl.program_id(0), tl.program_id(1) * BN, tl.program_id(2).to(tl.int64)
    b, start = tl.program_id(2) // chunks, unit(first + tl.program_id(2) % chunks * chunk)
    chunk, width, keys = unit(chunk), unit(width), past + queries
    low, high = chunk_rows(n, tl.load(Old + bc), start, chunk, queries)
    if low < high:
        key = tl.load(Keys + bc * width + n + tl.arange(0, BN))
        k, v = load_rows(head_of(K, b, h // GROUP), key, keys, D), load_rows(head_of(V, b, h // GROUP), key, keys, D)
        by_row = (b.to(tl.int64) * H + h) * unit(queries + 127)
        Bias += bc * chunk * width
        DBias += bc * chunk * width
        dk, dv = tl.zeros([BN, D], tl.float32), tl.zeros([BN, D], tl.float32)
        ahead = tl.load(tile_at(Bias, n, low, chunk, BN, BM))
        for m in range(low, high, BM):
            rows = start + m + tl.arange(0, BM)
            q, do = load_rows(head_of(Q, b, h), rows, queries, D), load_rows(head_of(DOut, b, h), rows, queries, D)
            s = matmul(k, tl.trans(q), unpack(ahead, BN, BM))
            ahead = tl.load(tile_at(Bias, n, tl.minimum(m + BM, high - BM), chunk, BN, BM))
            p = tl.exp2((s - tl.load(Lse + by_row + rows)[None, :]) * (scale * LOG2E))
            dv = matmul(p, do, dv)
            dl = p * (matmul(v, tl.trans(do)) - tl.load(Delta + by_row + rows)[None, :])
            tl.atomic_add(tile_at(DBias, n, m, chunk, BN, BM), pack(dl), sem="relaxed")
            dl = dl.to(q.dtype)
            dk = matmul(dl, q, dk)
            add_rows(head_of(DQ, b, h), rows, queries, matmul(tl.trans(dl), k) * scale)
        add_rows(head_of(DK, b, h // GROUP), key, keys, dk * scale)
        add_rows(head_of(DV, b, h // GROUP), key, keys, dv)
