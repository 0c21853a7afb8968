"""Which keys each chunk of queries must look at.

A few chunks make a stretch. A chunk's list has, in this order:
- *quiet* keys: alive, older than the stretch, and given no vote in it. Their F is one number for the whole stretch.
- *voted* keys: the other live ones, and the few quiet ones that don't fill a block.
- its own keys, and then later ones as padding, which no query of the chunk sees.

A place in a list is a slot, and position 0 always has the first. Nothing here waits for the GPU, so lists have
room for every key.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.selective.call import Call
from heedful.kernels.selective.votes import cast_votes
from heedful.kernels.tiles import PAD, Tiling, head_of, kernel, load_rows, round_up, strided, tiling_for, unit

CHUNK, STRETCH = 256, 1024  # queries; powers of two, and no fewer than a tile has
DEAD, VOTED, QUIET = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
TILINGS = {"tally": {128: Tiling(128, 64, 4, 4), 256: Tiling(128, 128, 8, 3), 512: Tiling(32, 32, 4, 2)}}


class Layout(NamedTuple):
    queries: int
    past: int
    chunk: int  # queries that share a list
    chunks: int
    stretch: int  # queries that share their quiet keys
    width: int  # slots in a list

    @classmethod
    def of(cls, queries: int, keys: int, skip: bool) -> "Layout":
        chunk = CHUNK if skip else STRETCH  # short chunks are there to drop dead keys sooner
        chunks = (queries + chunk - 1) // chunk
        return cls(queries, keys - queries, chunk, chunks, STRETCH, round_up(keys - queries + chunks * chunk) + PAD)


class Lists(NamedTuple):
    keys: Tensor  # [batch, chunks, width]
    before: Tensor  # [batch, chunks, width]: by slot, the history where the chunk starts
    counts: Tensor  # [batch, chunks, 2]: the slots at which the voted keys and the chunk's own begin

    @classmethod
    def empty(cls, history: Tensor, layout: Layout) -> "Lists":
        shape = history.shape[0], layout.chunks
        keys, counts = (history.new_empty(*shape, size, dtype=torch.int32) for size in (layout.width, 2))
        return cls(keys, history.new_empty(*shape, layout.width), counts)


def voter(call: Call) -> tuple[Any, ...]:
    """The voting head's q and k as one kernel argument. Kernels read head 0 of them."""
    return tuple(map(strided, call.voters))


def fill(lists: Lists, layout: Layout, call: Call, history: Tensor, limit: Tensor, step: int, whole: bool) -> Tensor:
    """List the keys with F <= limit, and add the votes to `history` [batch, keys] in place.

    Unless the history is wanted `whole`, dead keys may stop gathering votes.
    Returns a table [batch, steps, width] of each listed key's history before every `step` queries.
    """
    batch, voting, tiling = len(history), call.voters[0], tiling_for(TILINGS["tally"], call.q, call.voters[0])
    table = history.new_empty(batch, layout.chunks * layout.chunk // step, layout.width)
    state = history.new_zeros(lists.keys.shape, dtype=torch.int8)
    tally[-(-call.k.shape[2] // tiling.keys) * batch,](
        voter(call), history, history.stride(0), limit, table, state, int(whole), *layout, call.vote_scale,
        step, voting.shape[3], **tiling.options,
    )  # fmt: skip
    list_live[(batch * layout.chunks,)](state, table, *lists, *layout, step, BN=4096, num_warps=16)
    return table


@kernel
def tally(
    Voter: tl.tuple, History: tl.tensor, stride: int, Limit: tl.tensor, Table: tl.tensor, State: tl.tensor, whole: int,
    queries: int, past: int, chunk: int, chunks: int, stretch: int, width: int, scale: float,
    STEP: tl.constexpr, DS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Follow a block of keys down the queries while any lives. Write its rows of Table, and its State by chunk."""
    keys, width, steps = past + queries, unit(width), tl.arange(0, BM // STEP)
    batch = tl.num_programs(0) // tl.cdiv(keys, BN)
    n, b = tl.program_id(0) // batch * BN, tl.program_id(0) % batch  # the longest first
    key, start = n + tl.arange(0, BN), tl.maximum(n - past, 0) // BM * BM
    History += b.to(tl.int64) * stride + key
    Table += b.to(tl.int64) * (chunks * chunk // STEP) * width
    State += (b.to(tl.int64) * chunks + start // chunk) * width
    qs, k = head_of(Voter[0], b, 0), load_rows(head_of(Voter[1], b, 0), key, keys, DS)
    f, limit, state = tl.load(History, key < keys, 0.0), tl.load(Limit + b), tl.zeros([BN], tl.int32)
    while (start < queries) & ((whole > 0) | (n == 0) | ~(tl.min(f, 0) > limit)):
        stop = tl.minimum((start // (2 * stretch) + 1) * 2 * stretch, queries)
        for m in range(start, stop, BM):
            rows, edge = m + tl.arange(0, BM), (n + BN > past + m) | (m + BM > queries)
            votes = cast_votes(k, load_rows(qs, rows, queries, DS), key, rows, past, queries, edge)
            votes = tl.where(key[:, None] > 0, tl.sum(votes.reshape(BN, BM // STEP, STEP), 2) * scale, 0.0)
            earlier = tl.sum(tl.where(steps[None, :, None] > steps[None, None, :], votes[:, None, :], 0.0), 2)
            tl.store(Table + (m // STEP + steps).to(tl.int64)[None, :] * width + key[:, None], f[:, None] + earlier)
            total = tl.sum(votes, 1)
            state = tl.where(m & (chunk - 1) == 0, tl.where((f > limit) & (key > 0), DEAD, QUIET), state)
            state = tl.where(total > 0, tl.minimum(state, VOTED), state)
            tl.store(State + key, state.to(tl.int8))
            State += tl.where((m + BM) & (chunk - 1) == 0, width, 0)
            f += total
        start = stop
    tl.store(History, f, key < keys)


@triton.jit
def _states(
    State: tl.tensor, key: tl.tensor, c: tl.tensor, past: int, chunk: int, chunks: int, stretch: int, width: int
) -> tl.tensor:
    """What the keys are to chunk c. A key is QUIET only if it is so in every chunk of the stretch."""
    first, own = c * chunk // stretch * stretch // chunk, past + c * chunk
    inside, quiet = key < unit(own + 127), key < past + first * chunk
    for other in range(first, tl.minimum(first + stretch // chunk, chunks)):
        quiet &= tl.load(State + tl.cast(other, tl.int64) * width + key, inside, DEAD) == QUIET
    alive = (key < own) & (tl.load(State + c.to(tl.int64) * width + key, inside, DEAD) != DEAD)
    return tl.where(quiet, QUIET, tl.where(alive, VOTED, DEAD))


@kernel
def list_live(
    State: tl.tensor, Table: tl.tensor, Keys: tl.tensor, Before: tl.tensor, Counts: tl.tensor,
    queries: int, past: int, chunk: int, chunks: int, stretch: int, width: int, STEP: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    bc, lane, width = tl.program_id(0), tl.arange(0, BN), unit(width)
    c = bc % chunks
    own = past + c * chunk
    State += (bc - c).to(tl.int64) * width
    Table += bc.to(tl.int64) * (chunk // STEP) * width
    Keys += bc.to(tl.int64) * width
    Before += bc.to(tl.int64) * width
    found = tl.zeros([BN], tl.int32)
    for n in range(0, own, BN):
        found += (_states(State, n + lane, c, past, chunk, chunks, stretch, width) == QUIET).to(tl.int32)
    quiet, old = 0, tl.sum(found, 0)
    for n in range(0, own, BN):
        history = tl.load(Table + n + lane, n + lane < unit(own + 127))
        state = _states(State, n + lane, c, past, chunk, chunks, stretch, width)
        ones = (state == QUIET).to(tl.int32) + ((state == VOTED).to(tl.int32) << 16)  # two counts in one scan
        rank, total = tl.cumsum(ones, 0) - ones, tl.sum(ones, 0)
        slot = tl.where(state == QUIET, quiet + (rank & 0xFFFF), old + (rank >> 16))
        tl.store(Keys + slot, n + lane, state != DEAD)
        tl.store(Before + slot, history, state != DEAD)
        quiet += total & 0xFFFF
        old += total >> 16
    tl.store(Counts + 2 * bc, unit(quiet))
    tl.store(Counts + 2 * bc + 1, old)
    tl.store(Keys + old + lane, own + lane, lane < chunk + 128)
    tl.store(Before + old + lane, 0.0, lane < chunk + 128)
