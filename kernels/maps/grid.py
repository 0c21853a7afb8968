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

    def row_of(self, query: int) -> int:
        return (query - self.queries.start) // self.pooling


class Cells:
    """Sums up the tiles of some heads' maps."""

    def __init__(self, grid: Grid, heads: int, device: torch.device) -> None:
        self.grid = grid
        self._sums = torch.zeros(heads, *grid.shape, device=device)

    def add_tile(self, tile: Tensor, first: int, keys: Tensor | int, heads: slice = slice(None)) -> None:
        """Add the part of tile [heads, queries, keys] that lies in the window.

        Its rows are the queries from `first` on. `keys` holds its columns' rising positions, or the first of a run.
        """
        grid = self.grid
        start, stop = max(first, grid.queries.start), min(first + tile.shape[1], grid.queries.stop)
        low, high = self.columns(keys, tile.shape[2])
        if start >= stop or low >= high:
            return
        tile = tile[:, start - first : stop - first, low:high]
        if grid.pooling > 1:
            rows = (torch.arange(start, stop, device=tile.device) - grid.queries.start) // grid.pooling
            tile = (rows.unique_consecutive()[:, None] == rows).to(tile.dtype) @ tile
        self.add_rows(tile, grid.row_of(start), keys + low if isinstance(keys, int) else keys[low:high], heads)

    def columns(self, keys: Tensor | int, count: int) -> list[int]:
        """Which of `count` keys lie in the window, as [low, high]."""
        edges = self.grid.keys.start, self.grid.keys.stop
        if isinstance(keys, int):
            return [min(max(edge - keys, 0), count) for edge in edges]
        return torch.searchsorted(keys, keys.new_tensor(edges)).tolist()

    def add_rows(self, sums: Tensor, row: int, keys: Tensor | int, heads: slice = slice(None)) -> None:
        """Add sums [heads, rows of cells, keys], which are pooled over queries and hold only the window's keys."""
        start, count = self.grid.keys.start, sums.shape[2]
        step = min(self.grid.pooling, len(self.grid.keys))
        low, high = (keys, keys + count - 1) if isinstance(keys, int) else keys[[0, -1]].tolist()
        left, right = (low - start) // step, (high - start) // step + 1
        corner = start + left * step
        spread = sums.new_zeros(*sums.shape[:2], (right - left) * step)
        spread[..., slice(low - corner, high + 1 - corner) if high - low < count else keys - corner] = sums
        self._sums[heads, row : row + sums.shape[1], left:right] += spread.unflatten(2, (-1, step)).sum(3)

    def finish(self, view: View) -> Tensor:
        """[heads, rows, columns]. Weights are means over queries, so rows keep their sum. History is a plain mean."""
        self._sums /= self._sizes(self.grid.queries)[:, None]
        if view == "history":
            self._sums /= self._sizes(self.grid.keys)
        return self._sums

    def _sizes(self, axis: range) -> Tensor:
        return torch.arange(len(axis), 0, -self.grid.pooling, device=self._sums.device).clamp(max=self.grid.pooling)
