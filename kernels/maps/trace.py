"""What is kept of one layer, so that any window of its maps can be worked out."""

import math
from collections.abc import Generator, Sequence
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from heedful.kernels.inputs import sum_dtype
from heedful.kernels.maps.grid import Cells, Grid, View

T = TypeVar("T")
Work = Generator[None, None, T]  # a long job that yields between small pieces, and returns its result

ALIVE = -1  # in place of the position at which a key died


class Marks:
    """Every key's history at the start of each span of queries, as far as a walk has come."""

    def __init__(self, spans: int, shape: Sequence[int], like: Tensor) -> None:
        self.table = like.new_zeros(spans + 1, *shape, dtype=sum_dtype(like))
        self.reached = 0  # the last entry that is known

    def record(self, index: int, history: Tensor) -> None:
        if index == self.reached + 1:
            self.table[index], self.reached = history, index


class Trace:
    """One layer's q [heads, length, head_dim] and k [kv_heads, length, head_dim], and its history at a few marks.

    The queries are cut into at most SPANS spans, so memory is linear in length. A window starts from the mark
    before it. A selective key whose history is over `bound` at a mark is dead, and has weight 0 from there on.
    Several jobs may take turns on one trace: all that they share is whole between any two pieces.
    """

    SPANS: ClassVar[int]
    LEAST_SPAN: ClassVar[int]  # queries; spans are multiples of it

    def __init__(self, operator: str, q: Tensor, k: Tensor, bound: float = math.inf) -> None:
        self.operator, self.q, self.k, self.bound = operator, q, k, bound
        self.heads, self.length, self.scale = len(q), q.shape[1], q.shape[2] ** -0.5
        self.span = math.ceil(self.length / (self.SPANS * self.LEAST_SPAN)) * self.LEAST_SPAN
        self.spans = math.ceil(self.length / self.span)
        self._died_at = torch.full((self.length,), ALIVE, device=q.device)

    @property
    def nbytes(self) -> int:
        return self.q.nbytes + self.k.nbytes + self._died_at.nbytes

    def pooled(self, view: View, heads: Sequence[int], grid: Grid) -> Work[Tensor]:
        """[heads, rows, columns] in float32. A key that comes after its query counts as 0 in every view."""
        shared = view == "history" and self.operator == "selective"  # all heads have the same F
        cells = Cells(grid, 1 if shared else len(heads), self.q.device)
        if grid.keys.start < grid.queries.stop and (view, self.operator) != ("history", "softmax"):
            yield from self._fill(cells, "plain" if self.operator == "softmax" else view, [0] if shared else heads)
        return cells.finish(view).expand(len(heads), -1, -1)

    def died_at(self) -> Work[Tensor]:
        """[length]: the first query for which each key's F is over the bound, or ALIVE."""
        if self.bound < math.inf:
            yield from self._find_deaths()
        return self._died_at.where(self._died_at < self.length, ALIVE)

    def _fill(self, cells: Cells, view: View, heads: Sequence[int]) -> Work[None]:
        raise NotImplementedError

    def _find_deaths(self) -> Work[None]:
        raise NotImplementedError

    def _rows(self, index: int) -> range:
        return range(index * self.span, min((index + 1) * self.span, self.length))

    def _live(self, history: Tensor, stop: int) -> Tensor:
        """The positions before `stop` that are not dead. Position 0 is always one, since it gets no votes."""
        return (~(history[:stop] > self.bound)).nonzero()[:, 0]
