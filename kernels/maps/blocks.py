"""Triton kernels that pool a map over blocks of keys, in registers.

A history is a running sum over queries, so a program owns a block of keys and walks the queries. It writes one
number for each query: Out[head, block, row]. Keys[block] lists the block's positions, and fills up with one that
no query sees. Q holds only the queries from position `past` on, and K holds every key.
"""

import triton
import triton.language as tl

from heedful.kernels.dilution.passes import demand, dilute
from heedful.kernels.selective.votes import cast_votes, running_sums
from heedful.kernels.tiles import INTERPRETED, LOG2E, head_of, kernel, load_rows, matmul, triangle, unit


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    """The chip's own logarithm: one instruction where `tl.log` takes dozens, and good to 22 bits."""
    if INTERPRETED:
        return tl.log(x)
    else:  # noqa: RET505 (Triton compiles only the branch that is taken)
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1) * (1 / LOG2E)


@triton.jit
def _block(Keys: tl.tensor, past: int, BM: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """This program's keys, and the first tile of rows that sees any of them."""
    Keys += tl.program_id(0).to(tl.int64) * BN
    return tl.load(Keys + tl.arange(0, BN)), tl.maximum(tl.load(Keys) - past, 0) // BM * BM


@triton.jit
def _out(Out: tl.tensor, head: tl.tensor, queries: int) -> tl.tensor:
    return Out + (head.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * unit(queries + 127)


@kernel
def selective(
    Q: tl.tuple, K: tl.tuple, Voter: tl.tuple, Keys: tl.tensor, Before: tl.tensor, After: tl.tensor, Died: tl.tensor,
    Out: tl.tensor, queries: int, past: int, scale: float, bound: float, ratio: tl.tensor,
    PACK: tl.constexpr, D: tl.constexpr, VD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """The log of the block's sum of exp(L - F), for PACK heads that share one F. With no heads, the sum of F.

    Voter holds head 0's q and k. Without it, F is 0 and this is plain attention. If it is a selector's, `ratio`
    is its scale over the heads', and `bound` is a cut-off.
    """
    key, first = _block(Keys, past, BM, BN)
    zero, keys, heads = tl.program_id(1) * 0, past + queries, tl.program_id(1) * PACK
    ks = ()  # type: tuple[tl.tensor, ...]
    for h in tl.static_range(PACK):
        ks += (load_rows(head_of(K, zero, heads + h), key, keys, D),)
    if Voter is not None:
        k0, before = load_rows(head_of(Voter[1], zero, zero), key, keys, VD), tl.load(Before + key, key < keys, 0.0)
        carry, earlier, dead = tl.zeros([BN], tl.float32), triangle(BM), tl.zeros([BN], tl.int32)
    for m in range(first, queries, BM):
        rows = m + tl.arange(0, BM)
        if Voter is not None:
            q0 = load_rows(head_of(Voter[0], zero, zero), rows, queries, VD)
            votes = cast_votes(k0, q0, key, rows, past, queries)
            if ratio is not None:
                votes *= ratio
            f = running_sums(votes, earlier, carry + before / scale, k0)
            carry += tl.sum(votes, 1)
            dead += tl.sum((f > bound / scale).to(tl.int32), 1)
            f = tl.trans(f)
        else:
            f = tl.zeros([BM, BN], tl.float32)
        if PACK == 0:
            tl.store(_out(Out, zero, queries) + rows, tl.sum(f, 1) * scale)
        if ratio is not None:
            f = tl.where(f > bound / scale, float("inf"), f)
        bias = tl.where(key[None, :] <= past + rows[:, None], -f, float("-inf"))
        for h in tl.static_range(PACK):
            s = matmul(load_rows(head_of(Q, zero, heads + h), rows, queries, D), tl.trans(ks[h]), bias)
            top = tl.maximum(tl.max(s, 1), -1e30)  # finite in a row that sees none of the block
            mass = tl.sum(tl.exp2((s - top[:, None]) * (scale * LOG2E)), 1)
            tl.store(_out(Out, heads + h, queries) + rows, top * scale + _log(mass))
    if Voter is not None:
        after, end = before + carry * scale, past + tl.cdiv(queries, BM) * BM
        tl.store(After + key, after, key < keys)
        tl.store(Died + key, tl.minimum(end - dead, keys), (key < keys) & (before <= bound) & (after > bound))


@kernel
def dilution(
    Q: tl.tuple, K: tl.tuple, Lse: tl.tensor, Keys: tl.tensor, History: tl.tensor, Out: tl.tensor,
    queries: int, past: int, width: int, scale: float,
    LOGS: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """The block's sum of shares, or with LOGS of F. History [heads, width] is updated in place."""
    key, first = _block(Keys, past, BM, BN)
    h, keys = tl.program_id(1), past + queries
    History += h.to(tl.int64) * width + key
    Lse += h.to(tl.int64) * unit(queries + 127)
    k, before = load_rows(head_of(K, h * 0, h), key, keys, D), tl.load(History, key < keys, 0.0)
    earlier = triangle(BM)
    for m in range(first, queries, BM):
        rows = m + tl.arange(0, BM)
        q = load_rows(head_of(Q, h * 0, h), rows, queries, D)
        p = demand(k, q, tl.load(Lse + rows), key, past + rows, scale, True)
        inverse = dilute(p, before, earlier, k)
        tile = tl.where(key[:, None] <= past + rows[None, :], -_log(inverse), 0.0) if LOGS else p * inverse
        tl.store(_out(Out, h, queries) + rows, tl.sum(tile, 0))
        before += tl.sum(p, 1)
    tl.store(History, before, key < keys)
