"""Top-k, top-p and typical-p without a sort.

Each keeps a token if those of less distance weigh less than a goal, so each is a cut at some distance. The 31 bits of a
float's magnitude are in the order of its value, and the cut is found four bits at a time. In each turn every block
weighs its tokens below 16 candidates, and the next turn adds those tallies up to see which candidate was the last to
fall short. Of the tokens exactly at the cut, the lowest ids stay, as after a stable sort.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.decode.early import await_previous
from heedful.kernels.sampling.blocks import BLOCK, WARPS, all_blocks, block_kernel, launch, own_block, setting

TURNS = tl.constexpr(8)
WAYS = tl.constexpr(16)
SWEEP = tl.constexpr(WARPS.value * 32 * 4)  # tokens that a program's threads load at once


@triton.jit
def _shift(turn: tl.tensor) -> tl.tensor:
    """The lowest bit that a turn settles. The last turn has only three left."""
    return tl.maximum(27 - 4 * turn, 0)


@triton.jit
def _is_on(limit: tl.tensor, counts: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    return limit <= tl.where(counts != 0, BLOCKS * BLOCK, 1)


@triton.jit
def _read(Scores: tl.tensor, Distance: tl.tensor, at: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """Tokens' weights, and their distances as integers."""
    weights = tl.where(counts != 0, 1.0, tl.exp(tl.load(Scores + at)))
    return weights, tl.load(Distance + at).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _settle(
    Tallies: tl.tensor, Cuts: tl.tensor, limit: tl.tensor, counts: tl.tensor, turn: tl.tensor, BLOCKS: tl.constexpr
) -> tl.tuple:
    """The cut as far as a finished turn shows it, the goal, and where each block's tallies of that turn are."""
    blocks, exists = all_blocks(BLOCKS)
    First, ways = Tallies + (tl.program_id(0) * BLOCKS + blocks) * TURNS * WAYS, tl.arange(0, WAYS)
    whole = tl.sum(tl.load(First + WAYS - 1, exists, 0.0))  # a distance past 1e34 has no weight
    goal = tl.where(counts != 0, limit, limit * whole)
    below = tl.sum(tl.load(First[:, None] + turn * WAYS + ways[None, :], exists[:, None], 0.0), 0)
    digit = tl.sum(((below < goal) & (ways > 0) & ((turn < TURNS - 1) | (ways < 8))).to(tl.int32))
    return tl.load(Cuts + own_block(BLOCKS) * TURNS + turn) + (digit << _shift(turn)), goal, First + turn * WAYS


@block_kernel
def _tally(
    Scores: tl.tensor, Distance: tl.tensor, Limit: tl.tensor, Tallies: tl.tensor, Cuts: tl.tensor, counts: int,
    turn: int, BLOCKS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The tile is [sweeps, candidates, tokens], so that each thread first sums what it has loaded."""
    await_previous(EARLY)
    limit, block, ways = setting(Limit), own_block(BLOCKS), tl.arange(0, WAYS)
    if _is_on(limit, counts, BLOCKS):
        at = block * BLOCK + tl.arange(0, BLOCK // SWEEP)[:, None, None] * SWEEP + tl.arange(0, SWEEP)[None, None, :]
        weights, distance = _read(Scores, Distance, at, counts)
        cut = 0
        if turn > 0:
            cut = _settle(Tallies, Cuts, limit, counts, turn - 1, BLOCKS)[0]
        digits = ((distance - cut) >> _shift(turn)).to(tl.float32)
        below = tl.clamp(ways[None, :, None] - digits, 0.0, 1.0) * weights  # an instruction fewer than `where`
        tl.store(Tallies + (block * TURNS + turn) * WAYS + ways, tl.sum(tl.sum(below, 0), 1))
        tl.store(Cuts + block * TURNS + turn, cut)


@block_kernel
def _cut(
    Scores: tl.tensor, Distance: tl.tensor, Limit: tl.tensor, Tallies: tl.tensor, Cuts: tl.tensor, counts: int,
    BLOCKS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """In the last turn, the cut's own tally leaves the tokens at the cut out, and the next one has them in."""
    await_previous(EARLY)
    limit, at = setting(Limit), own_block(BLOCKS) * BLOCK + tl.arange(0, BLOCK)
    if _is_on(limit, counts, BLOCKS):
        weights, distance = _read(Scores, Distance, at, counts)
        cut, goal, Last = _settle(Tallies, Cuts, limit, counts, TURNS - 1, BLOCKS)
        blocks, exists = all_blocks(BLOCKS)
        nearer = tl.load(Last + (cut & 7), exists, 0.0)
        tied_by_block, tied = tl.load(Last + (cut & 7) + 1, exists, 0.0) - nearer, tl.where(distance == cut, weights, 0)
        ahead = tl.sum(tl.where(blocks < tl.program_id(1), tied_by_block, 0.0)) + (tl.cumsum(tied, 0) - tied)
        is_late = (distance == cut) & (ahead > 0) & (tl.sum(nearer) + ahead >= goal)  # the first one always stays
        tl.store(Scores + at, -float("inf"), (distance > cut) | is_late)


def keep_leading(scores: Tensor, distance: Tensor, share: Tensor, most: Tensor | None = None) -> Tensor:
    """As in `plain`, but in place, on padded scores. The programs of a row that sets no limit return at once."""
    tallies = scores.new_empty(scores.numel() // BLOCK.value, TURNS.value, WAYS.value)
    cuts = scores.new_empty(tallies.shape[:2], dtype=torch.int32)  # the bits that were known before each turn
    for limit, counts in (most, 1), (share, 0):
        if limit is not None:
            for turn in range(TURNS.value):
                launch(_tally, scores, distance, limit, tallies, cuts, counts, turn)
            launch(_cut, scores, distance, limit, tallies, cuts, counts)
    return scores
