"""A window of a map, and the cells that it is pooled into."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

View = Literal["weights", "plain", "history"]


class Grid(NamedTuple):
    """Cells start at the window's corner, so only the last row and column can be ragged."""

    queries: range
    keys: range
    pooling: int  # tokens along each side of a cell

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.queries[:: self.pooling]), len(self.keys[:: self.pooling])


class Cells:
    """Sums up the tiles of some heads' maps."""

    def __init__(self, grid: Grid, heads: int, device: torch.device) -> None:
        self.grid = grid
        self._sums = torch.zeros(heads, *grid.shape, device=device)

    def add(self, tile: Tensor, first: int, keys: Tensor, head: int = 0) -> None:
        """Add the part of tile [heads, queries, keys] that lies in the window.

        Its heads start at `head`, its rows at query `first`, and `keys` holds its columns' rising positions.
        """
        queries, window, pooling = self.grid
        start, stop = max(first, queries.start), min(first + tile.shape[1], queries.stop)
        low, high = torch.searchsorted(keys, keys.new_tensor([window.start, window.stop])).tolist()
        if start >= stop or low >= high:
            return
        tile = self._sum_rows(tile[:, start - first : stop - first, low:high], start - queries.start)
        tile, left = self._sum_columns(tile, keys[low:high] - window.start)
        (heads, rows, columns), top = tile.shape, (start - queries.start) // pooling
        self._sums[head : head + heads, top : top + rows, left : left + columns] += tile

    def finish(self, view: View) -> Tensor:
        """[heads, rows, columns]. Weights are means over queries, so rows keep their sum. History is a plain mean."""
        self._sums /= self._sizes(self.grid.queries)[:, None]
        if view == "history":
            self._sums /= self._sizes(self.grid.keys)
        return self._sums

    def _sum_rows(self, tile: Tensor, offset: int) -> Tensor:
        pooling, count = self.grid.pooling, tile.shape[1]
        if pooling == 1:
            return tile
        cell = (torch.arange(count, device=tile.device) + offset % pooling) // pooling
        cells = torch.arange((offset % pooling + count - 1) // pooling + 1, device=tile.device)
        return torch.bmm((cells[:, None] == cell).to(tile.dtype).expand(len(tile), -1, -1), tile)

    def _sum_columns(self, tile: Tensor, offsets: Tensor) -> tuple[Tensor, int]:
        """The sums, and the column of the first. Spreading the keys out makes each cell's sum a plain reduction."""
        step = min(self.grid.pooling, len(self.grid.keys))
        low, high = offsets[[0, -1]].tolist()
        left, right = low // step, high // step + 1
        spread = tile.new_zeros(*tile.shape[:2], (right - left) * step)
        gapless = high - low < len(offsets)
        spread[..., slice(low - left * step, high + 1 - left * step) if gapless else offsets - left * step] = tile
        return spread.unflatten(2, (-1, step)).sum(3), left

    def _sizes(self, axis: range) -> Tensor:
        return torch.arange(len(axis), 0, -self.grid.pooling, device=self._sums.device).clamp(max=self.grid.pooling)
