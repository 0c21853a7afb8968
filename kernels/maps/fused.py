"""Maps in Triton: one pass that leaves a number for each query and block of keys.

No block crosses the edge of a cell, so blocks can be normalised and pooled as if each were one key.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from heedful.kernels.dilution.fused import log_normaliser
from heedful.kernels.dilution.reference import EPS
from heedful.kernels.maps import blocks
from heedful.kernels.maps.grid import Grid
from heedful.kernels.maps.trace import Leg, Trace, Work
from heedful.kernels.tiles import PAD, Tiling, aligned, round_up, strided, tile_size, tiling_for, widened

SCRATCH = 2**27  # float32 elements in Out, unless PAD rows need more
UNSEEN = 2**30  # a position that comes after every query

# By the bytes in a row of q.
PACKS = {128: 2, 256: 2, 512: 1}  # heads that share one computation of F; more would crowd shared memory
TILINGS = {
    "selective": {128: Tiling(64, 64, 4, 2), 256: Tiling(64, 64, 4, 1), 512: Tiling(32, 32, 4, 1)},
    "dilution": {128: Tiling(32, 128, 4, 2), 256: Tiling(32, 64, 4, 2), 512: Tiling(32, 32, 4, 1)},
}


def cut_blocks(keys: Tensor, grid: Grid | None, size: int) -> Tensor:
    """Rising positions as [blocks, size], with a new block at each edge of a cell and of the window."""
    cell = torch.zeros_like(keys)
    if grid:
        cell = ((keys - grid.keys.start) // grid.pooling).clamp(min=-1).masked_fill(keys >= grid.keys.stop, UNSEEN)
    slot = (torch.arange(len(keys), device=keys.device) - torch.searchsorted(cell, cell)) % size
    block = (slot == 0).cumsum(0) - 1
    table = keys.new_full((int(block[-1]) + 1, size), UNSEEN, dtype=torch.int32)
    return table.index_put_((block, slot), keys.int())


class FusedTrace(Trace):
    SPANS, LEAST_SPAN = 16, 2048

    def _walk(self, leg: Leg) -> Work[None]:
        diluted = self.operator == "dilution" and leg.view != "plain"
        samples = (widened(x[None, :, :1]) for x in (self.q, *self.selector))
        tiling = tiling_for(TILINGS["dilution" if diluted else "selective"], *samples)
        table = cut_blocks(leg.keys, leg.cells.grid if leg.cells else None, tiling.keys)
        step = max(SCRATCH // (round_up(len(leg.heads), 2) * len(table)) // PAD, 1) * PAD
        for first in leg.rows[::step]:
            rows = slice(first, min(first + step, leg.rows.stop))
            tile = self._dilution(leg, rows, table, tiling) if diluted else self._selective(leg, rows, table, tiling)
            if leg.cells:
                leg.cells.add(tile.mT, first, table[:, 0].long())
            yield

    def _dilution(self, leg: Leg, rows: slice, table: Tensor, tiling: Tiling) -> Tensor:
        """[heads, blocks, rows]."""
        q, k = self._inputs(leg.heads, rows)
        queries, logs = q.shape[2], leg.view == "history"
        out = leg.history.new_zeros(len(leg.heads), len(table), round_up(queries))
        lse = log_normaliser(q.transpose(0, 1), k.transpose(0, 1), self.scale)  # as a batch, any count compiles alike
        blocks.dilution[len(table), len(leg.heads)](
            strided(q), strided(k), lse, table, leg.history, out,
            queries, rows.start, self.length, self.scale, logs, q.shape[3], **tiling.options,
        )  # fmt: skip
        return (out if logs else out.div_(out.sum(1, keepdim=True) + EPS))[..., :queries]

    def _selective(self, leg: Leg, rows: slice, table: Tensor, tiling: Tiling) -> Tensor:
        """[heads, blocks, rows], with one head for the history."""
        voter = _heads(self.voters[0][:, rows], [0]), _heads(self.voters[1][:, : rows.stop], [0])
        row, summed = max(tile_size(self.q.shape[2]), voter[0].shape[3], 64) * self.q.itemsize, leg.view == "history"
        pack = min(PACKS[row], len(self.q)) if leg.view == "weights" else 1
        heads = [0] if summed else [*leg.heads, *[0] * (-len(leg.heads) % pack)]
        q, k = self._inputs(heads, rows)
        queries = q.shape[2]
        out = q.new_full((len(heads), len(table), round_up(queries)), 0 if summed else -torch.inf, dtype=torch.float32)
        votes = [tuple(map(strided, voter)), table, leg.history.clone(), leg.history, self._died_at]
        blocks.selective[len(table), len(heads) // pack](
            strided(q), strided(k), *([None, table, None, None, None] if leg.view == "plain" else votes), out,
            queries, rows.start, self.scale, self.bound, self.vote_scale / self.scale if self.selector else None,
            0 if summed else pack, q.shape[3], voter[0].shape[3], **tiling.options,
        )  # fmt: skip
        out = out[: len(leg.heads)]
        if not summed:  # a softmax, in place
            out.sub_(out.amax(1, keepdim=True)).exp_().div_(out.sum(1, keepdim=True))
        return out[..., :queries]

    def _inputs(self, heads: Sequence[int], rows: slice) -> tuple[Tensor, Tensor]:
        """The rows' queries, and the keys up to their end, each as [1, heads, length, head_dim]."""
        return _heads(self.q[:, rows], heads), _heads(self.k[:, : rows.stop], [head // self.group for head in heads])


def _heads(x: Tensor, heads: Sequence[int]) -> Tensor:
    run = list(heads) == list(range(heads[0], heads[-1] + 1))
    return aligned(widened(x[None, slice(heads[0], heads[-1] + 1) if run else list(heads)]))
