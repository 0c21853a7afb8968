"""Triton kernels for head 0's votes: who is alive, F for the living, and the votes' gradient.

Queries are cut into chunks. Each chunk has a list of keys: `old` live ones from before it, then its own.
A place in that list is a slot. A span is as many chunks as the scratch holds, starting at query `first`.
Tiles here are keys by queries.
"""

import triton
import triton.language as tl

from heedful.kernels.selective import bound
from heedful.kernels.selective.scratch import pack, tile_at, unpack
from heedful.kernels.tiles import add_rows, head_of, kernel, load_rows, matmul, scan, triangle, unit

FADE = tl.constexpr(bound.FADE)


@triton.jit
def cast_votes(k: tl.tensor, q: tl.tensor, key: tl.tensor, rows: tl.tensor, past: int, queries: int) -> tl.tensor:
    voter = tl.where(rows < queries, past + rows, 0)  # padding casts none
    target = tl.where(key == 0, past + queries, key)  # and position 0 gets none
    return tl.where(target[:, None] < voter[None, :], tl.maximum(matmul(k, tl.trans(q)), 0.0), 0.0)


@triton.jit
def running_sums(x: tl.tensor, ones: tl.tensor, carry: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Running sums along the rows. F goes into an exponential, so it needs more bits than the inputs have."""
    return scan(x, ones, tl.zeros_like(x), 3 if k.dtype == tl.float32 else 2) + carry[:, None]


@triton.jit
def chunk_rows(slot: tl.tensor, old: tl.tensor, start: tl.tensor, chunk: int, queries: int) -> tl.tuple:
    """The rows of the chunk at `start` for which the scratch holds this slot's block. Often there are none."""
    return unit(tl.maximum(unit(slot) - old, 0)), tl.minimum(chunk, unit(queries - start + 127))


@kernel
def count_votes(
    Q: tl.tuple, K: tl.tuple, Table: tl.tensor,
    queries: int, past: int, first: int, chunk: int, chunks: int, width: int, scale: float,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Table[b, c + 1, key] = the votes that chunk c casts against the key."""
    n, bc = tl.program_id(1) * BN, tl.program_id(0)
    b, c = bc // chunks, bc % chunks
    start, key = first + c * chunk, n + tl.arange(0, BN)
    q0, k = head_of(Q, b, b * 0), load_rows(head_of(K, b, b * 0), key, past + queries, D)
    total = tl.zeros([BN, BM], tl.float32)
    for m in range(tl.maximum(start, n - past), tl.minimum(start + chunk, queries), BM):
        rows = m + tl.arange(0, BM)
        total += cast_votes(k, load_rows(q0, rows, queries, D), key, rows, past, tl.minimum(start + chunk, queries))
    tl.store(Table + (bc + b + 1).to(tl.int64) * unit(width) + key, tl.sum(total, 1) * scale)


@kernel
def list_live(
    Table: tl.tensor, Limit: tl.tensor, Keys: tl.tensor, Old: tl.tensor,
    past: int, first: int, chunk: int, chunks: int, width: int, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Write each chunk's list, given Table[b, c, key] = the key's history where chunk c starts."""
    bc = tl.program_id(0)
    b, own = bc // chunks, past + first + bc % chunks * chunk
    Table += (bc + b).to(tl.int64) * unit(width)
    Keys += bc.to(tl.int64) * unit(width)
    limit, old = tl.load(Limit + b), 0
    for n in range(0, own, BN):
        key = n + tl.arange(0, BN)
        dead = tl.load(Table + key, key < unit(width), 0.0) > limit
        live = ((key < own) & (~dead | (key == 0))).to(tl.int32)
        tl.store(Keys + old + tl.cumsum(live, 0) - 1, key, live > 0)
        old += tl.sum(live, 0)
    tl.store(Old + bc, old)
    for n in range(0, chunk + 128, BN):  # keys after the chunk fill the last block: no query sees them
        offset = n + tl.arange(0, BN)
        tl.store(Keys + old + offset, own + offset, old + offset < width)


@kernel
def write_bias(
    Q: tl.tuple, K: tl.tuple, Table: tl.tensor, Keys: tl.tensor, Old: tl.tensor, Bias: tl.tensor,
    Held: tl.tensor, DBias: tl.tensor,
    queries: int, past: int, first: int, chunk: int, chunks: int, width: int, scale: float,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Bias = -F in raw units, and -inf for the future. It is made once for all heads.

    Forward, it is laid out [row, slot], and Held[b], if given, gains the memory loss.
    Backward, it is [slot, row], and DBias starts at that loss's share of the gradient, Held[b].
    """
    n, bc = tl.program_id(1) * BN, tl.program_id(0).to(tl.int64)
    b, start = tl.program_id(0) // chunks, first + tl.program_id(0) % chunks * chunk
    chunk, width = unit(chunk), unit(width)
    low, high = chunk_rows(n, tl.load(Old + bc), start, chunk, queries)
    if low < high:
        key = tl.load(Keys + bc * width + n + tl.arange(0, BN))
        q0, k = head_of(Q, b, b * 0), load_rows(head_of(K, b, b * 0), key, past + queries, D)
        carry = tl.load(Table + (bc + b) * width + key, key < width, 0.0) / scale
        earlier, held = triangle(BM), tl.zeros([BN], tl.float32)
        for m in range(low, high, BM):
            rows = start + m + tl.arange(0, BM)
            votes = cast_votes(k, load_rows(q0, rows, queries, D), key, rows, past, queries)
            f = running_sums(votes, earlier, carry, k)
            f = tl.where(key[:, None] <= past + rows[None, :], f, float("inf"))
            carry += tl.sum(votes, 1)
            fading = tl.where(rows[None, :] < queries, tl.maximum(1 - f * (scale / FADE), 0.0), 0.0)
            if DBias is None:
                tl.store(tile_at(Bias + bc * chunk * width, m, n, width, BM, BN), pack(tl.trans(-f)))
                held += tl.sum(fading, 1)
            else:
                tl.store(tile_at(Bias + bc * chunk * width, n, m, chunk, BN, BM), pack(-f))
                seed = tl.where(fading > 0, tl.load(Held + b) / FADE, 0.0)
                tl.store(tile_at(DBias + bc * chunk * width, n, m, chunk, BN, BM), pack(seed))
        if DBias is None and Held is not None:
            tl.atomic_add(Held + b, tl.sum(held, 0), sem="relaxed")


@kernel
def backward_votes(
    Q: tl.tuple, K: tl.tuple, Keys: tl.tensor, Old: tl.tensor, DBias: tl.tensor, Later: tl.tensor,
    DQ: tl.tuple, DK: tl.tuple,
    queries: int, past: int, first: int, chunk: int, chunks: int, width: int, scale: float,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, TOTALS: tl.constexpr,
) -> None:  # fmt: skip
    """A vote's gradient is the sum of dF over all later queries, so this walks the rows backwards.

    Later[b, r, key] mirrors Table, from the last chunk to the first. TOTALS only writes each chunk's own sum.
    """
    n, bc = tl.program_id(1) * BN, tl.program_id(0).to(tl.int64)
    b, c = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    chunk, width, start = unit(chunk), unit(width), first + c * chunk
    low, high = chunk_rows(n, tl.load(Old + bc), start, chunk, queries)
    if low < high:
        key = tl.load(Keys + bc * width + n + tl.arange(0, BN))
        entry = Later + (b.to(tl.int64) * (chunks + 1) + chunks - 1 - c) * width + key
        q0, k = head_of(Q, b, b * 0), load_rows(head_of(K, b, b * 0), key, past + queries, D)
        carry = tl.zeros([BN], tl.float32) if TOTALS else tl.load(entry, key < width, 0.0)
        later, dk = tl.trans(triangle(BM)), tl.zeros([BN, D], tl.float32)
        for step in range(BM, high - low + BM, BM):
            m = tl.multiple_of(high - step, BM)
            df = -unpack(tl.load(tile_at(DBias + bc * chunk * width, n, m, chunk, BN, BM)), BN, BM)
            if not TOTALS:
                rows = start + m + tl.arange(0, BM)
                q = load_rows(q0, rows, queries, D)
                cast = cast_votes(k, q, key, rows, past, queries) > 0
                ds = tl.where(cast, running_sums(df, later, carry, k) * scale, 0.0).to(q.dtype)
                dk = matmul(ds, q, dk)
                add_rows(head_of(DQ, b, b * 0), rows, queries, matmul(tl.trans(ds), k))
            carry += tl.sum(df, 1)
        if TOTALS:
            tl.store(entry + width, carry, key < width)
        else:
            add_rows(head_of(DK, b, b * 0), key, past + queries, dk)
