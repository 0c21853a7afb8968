"""The selective forward pass: flash attention over each chunk's list, first its quiet keys and then the voted.

F is never stored. A program that meets voted keys sums their votes itself, once for a PACK of heads.
Logits and normalisers here are in powers of two.
"""

import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.selective import lists as listing
from heedful.kernels.selective.call import Call
from heedful.kernels.selective.lists import Layout, Lists, voter
from heedful.kernels.selective.votes import as_bias, ballot, on_edge
from heedful.kernels.tiles import (
    LOG2E,
    PAD,
    Tiling,
    head_of,
    kernel,
    load_rows,
    matmul,
    round_up,
    row_pointers,
    scan,
    splits_for,
    store_rows,
    strided,
    tiling_for,
    triangle,
    unit,
)

TABLE = 2**26  # the most elements in a table of histories, unless one stretch or a backward pass needs more
TILINGS = {
    "quiet": {128: Tiling(64, 128, 4, 5), 256: Tiling(64, 64, 4, 5), 512: Tiling(32, 32, 4, 1)},
    "voted": {128: Tiling(64, 64, 4, 2, heads=2), 256: Tiling(64, 32, 4, 5), 512: Tiling(32, 32, 4, 1)},
}


def span_of(call: Call) -> int:
    """How many queries to take at a time, so that memory stays linear in length."""
    step = tiling_for(TILINGS["voted"], call.q, call.voters[0]).rows
    return round_up(TABLE * step // (len(call.k) * call.k.shape[2]) + 1, listing.STRETCH)


def run(
    call: Call,
    layout: Layout,
    lists: Lists,
    history: Tensor,
    limit: Tensor,
    whole: bool,
    results: list[Tensor],
    held: Tensor | None,
) -> None:
    """Add to `history` and `held`, and fill `lists` and `results`: the output, lse and perhaps the rounding error."""
    (batch, heads, queries, head_dim), voting = call.q.shape, call.voters[0]
    tilings = {name: tiling_for(table, call.q, voting) for name, table in TILINGS.items()}
    rows, group = round_up(queries), heads // call.k.shape[1]
    table = listing.fill(lists, layout, call, history, limit, tilings["voted"].rows, whole)
    splits = splits_for(batch * heads * rows // PAD, layout.past)
    partial = history.new_empty(batch * splits, heads, rows, head_dim), history.new_empty(batch * splits, heads, rows)
    outputs = tuple(map(strided, partial)), tuple(map(strided, results))
    inputs = strided(call.q), strided(call.k), strided(call.v), voter(call), table, *lists
    for name, tiling in tilings.items():
        if name == "quiet" and layout.past < PAD and queries <= layout.stretch:
            continue  # no block of keys is older than the only stretch
        tiling = _packed(tiling, heads, group)
        attend[batch * heads // tiling.heads * (rows // tiling.rows), splits](
            *inputs, *outputs, held, *layout, call.scale, call.vote_scale, call.cutoff, call.fade,
            heads, group, tiling.heads, name == "voted", head_dim, voting.shape[3], **tiling.options,
        )  # fmt: skip
    if splits > 1:
        join_splits[batch * heads, rows // 32](*outputs, queries, splits, heads, head_dim, 32)


def _packed(tiling: Tiling, heads: int, group: int) -> Tiling:
    """A pack must divide the heads, and either have a key head for each or share one."""
    if tiling.heads == 1 or (heads % 2 == 0 and (group == 1 or group % 2 == 0)):
        return tiling
    return tiling._replace(heads=3, keys=tiling.keys // 2) if group % 3 == 0 else tiling._replace(heads=1)


@triton.jit
def _blank(BM: tl.constexpr, D: tl.constexpr) -> tl.tuple:
    """The state of an online softmax: each row's weighted sum, largest logit and sum of weights."""
    return tl.zeros([BM, D], tl.float32), tl.full([BM], -1e30, tl.float32), tl.zeros([BM], tl.float32)


@triton.jit
def _absorb(state: tl.tuple, s: tl.tensor, v: tl.tensor) -> tl.tuple:
    acc, top, mass = state
    new_top = tl.maximum(top, tl.max(s, 1))
    p, shrink = tl.exp2(s - new_top[:, None]), tl.exp2(top - new_top)
    return matmul(p, v, acc * shrink[:, None]), new_top, mass * shrink + tl.sum(p, 1)


@triton.jit
def _settle(state: tl.tuple) -> tl.tuple:
    """The rows' outputs and log normalisers."""
    acc, top, mass = state
    mass = tl.maximum(mass, 1.0)  # less only in a split where the row sees no key
    return acc * (1 / mass)[:, None], top + tl.log2(mass)


@triton.jit
def _partial(Partial: tl.tuple, part: tl.tensor, h: tl.tensor, rows: tl.tensor, D: tl.constexpr) -> tl.tuple:
    return row_pointers(head_of(Partial[0], part, h), rows, D), head_of(Partial[1], part, h)[0] + rows


@triton.jit
def _finish(state: tl.tuple, Results: tl.tuple, b: tl.tensor, h: tl.tensor, rows: tl.tensor, queries: int) -> None:
    exact, lse = _settle(state)
    out = exact.to(Results[0][0].dtype.element_ty)
    store_rows(head_of(Results[0], b, h), rows, queries, out)
    if len(Results) > 2:
        store_rows(head_of(Results[2], b, h), rows, queries, exact - out.to(tl.float32))
    tl.store(head_of(Results[1], b, h)[0] + rows, tl.where(rows < queries, lse, float("inf")))


@kernel
def attend(
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, Voter: tl.tuple,
    Table: tl.tensor, Keys: tl.tensor, Before: tl.tensor, Counts: tl.tensor,
    Partial: tl.tuple, Results: tl.tuple, Held: tl.tensor,
    queries: int, past: int, chunk: int, chunks: int, stretch: int, width: int,
    scale: float, vote_scale: float, cutoff: tl.tensor, fade: float,
    H: tl.constexpr, GROUP: tl.constexpr, PACK: tl.constexpr, VOTED: tl.constexpr,
    D: tl.constexpr, DS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a block of rows in a PACK of heads. The quiet launch leaves Partial, and the VOTED one resumes."""
    tiles, splits = unit(queries + 127) // BM, tl.num_programs(1)
    bh, m = tl.program_id(0) // tiles * PACK, (tiles - 1 - tl.program_id(0) % tiles) * BM  # the longest first
    b, h = bh // H, bh % H
    bc, part, rows, keys = b * chunks + m // chunk, b * splits + tl.program_id(1), m + tl.arange(0, BM), past + queries
    quiet, old = tl.load(Counts + 2 * bc), tl.load(Counts + 2 * bc + 1)
    if VOTED:
        low, high = quiet, tl.where(m < queries, old + m % chunk + BM, quiet)
    else:
        low, high = 0, quiet
        if quiet == 0:
            return
    Keys += bc.to(tl.int64) * unit(width)
    Before += bc.to(tl.int64) * unit(width)
    Table += (b.to(tl.int64) * chunks * chunk + m) // BM * unit(width)

    qs, states = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tuple, ...]
    for i in tl.static_range(PACK):
        qs += (load_rows(head_of(Q, b, h + i), rows, queries, D),)
        acc, top, mass = _blank(BM, D)
        if VOTED:  # noqa: SIM102 (one test is made when compiling, and the other when running)
            if quiet > 0:
                Acc, Lse = _partial(Partial, part, h + i, rows, D)
                acc, top, mass = tl.load(Acc), tl.load(Lse), mass + 1
        states += ((acc, top, mass),)
    if VOTED:
        voter_q, earlier = load_rows(head_of(Voter[0], b, 0), rows, queries, DS), tl.trans(triangle(BM))
        held = tl.zeros([BM], tl.float32)
    else:
        held = tl.zeros([BN], tl.float32)

    share = tl.cdiv(high - low, BN * splits) * BN
    low = tl.multiple_of(low + tl.program_id(1) * share, BN)
    for n in range(low, tl.minimum(low + share, high), BN):
        slot = tl.multiple_of(n, BN) + tl.arange(0, BN)
        key = tl.load(Keys + slot)
        if VOTED:
            # Masks go by slot, which needs no load: the list is as if the chunk came after `old` cached keys.
            place = old - m // chunk * chunk
            edge, k = on_edge(n, n + BN - 1, m, BM, place, queries), load_rows(head_of(Voter[1], b, 0), key, keys, DS)
            votes = tl.maximum(matmul(voter_q, tl.trans(k)), 0.0)
            if edge:
                target, voting = ballot(slot, rows, place, queries)
                votes = tl.where(target[None, :] < voting[:, None], votes, 0.0)
            f = scan(votes, earlier, tl.zeros_like(votes), 3 if k.dtype == tl.float32 else 2, True)
            f = f * vote_scale + tl.load(Table + key)[None, :]
            if edge:
                f = tl.where(slot[None, :] <= place + tl.minimum(rows, queries - 1)[:, None], f, float("inf"))
        else:
            f = tl.load(Before + slot)[None, :]
        if Held is not None:
            held += tl.sum(tl.maximum(1 - f * (1 / fade), 0.0), 1 if VOTED else 0)
        bias, before, states = as_bias(f, cutoff), states, ()
        for i in tl.static_range(PACK):
            k = load_rows(head_of(K, b, h // GROUP + i // GROUP), key, keys, D)
            v = load_rows(head_of(V, b, h // GROUP + i // GROUP), key, keys, D)
            states += (_absorb(before[i], matmul(qs[i], tl.trans(k)) * (scale * LOG2E) + bias, v),)

    if Held is not None:  # noqa: SIM102
        if h == 0:
            held = tl.where(rows < queries, held, 0.0) if VOTED else held * tl.minimum(tl.maximum(queries - m, 0), BM)
            tl.atomic_add(Held + b, tl.sum(held, 0), sem="relaxed")
    for i in tl.static_range(PACK):
        if (splits == 1) & VOTED:
            _finish(states[i], Results, b, h + i, rows, queries)
        else:
            Acc, Lse = _partial(Partial, part, h + i, rows, D)
            out, lse = _settle(states[i])
            tl.store(Acc, out)
            tl.store(Lse, lse)


@kernel
def join_splits(
    Partial: tl.tuple, Results: tl.tuple, queries: int, splits: int, H: tl.constexpr, D: tl.constexpr, BM: tl.constexpr
) -> None:
    rows, b, h = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(0) // H, tl.program_id(0) % H
    acc, top, mass = _blank(BM, D)
    for part in range(b * splits, (b + 1) * splits):
        Acc, Lse = _partial(Partial, part, h, rows, D)
        lse = tl.load(Lse)
        new_top = tl.maximum(top, lse)
        weight, shrink = tl.exp2(lse - new_top), tl.exp2(top - new_top)
        acc, top, mass = acc * shrink[:, None] + tl.load(Acc) * weight[:, None], new_top, mass * shrink + weight
    _finish((acc, top, mass), Results, b, h, rows, queries)
