"""What is kept of one layer, so that any window of its maps can be worked out."""

import math
from collections.abc import Generator, Sequence
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from heedful.kernels.inputs import sum_dtype
from heedful.kernels.maps.grid import Cells, Grid, View

T = TypeVar("T")
Work = Generator[None, None, T]  # a long job that yields between small pieces, and returns its result

ALIVE = -1  # in place of the position at which a key died


class Marks:
    """Every key's history at the start of each span of queries, as far as a walk has come."""

    def __init__(self, spans: int, length: int, like: Tensor) -> None:
        self.table = like.new_zeros(spans + 1, length, dtype=sum_dtype(like))
        self.reached = 0  # the last entry that is known

    def record(self, index: int, history: Tensor) -> None:
        if index == self.reached + 1:
            self.table[index], self.reached = history, index


class Leg(NamedTuple):
    """A stretch of a walk down the queries."""

    view: View
    heads: Sequence[int]
    rows: range
    keys: Tensor  # the rising positions of the keys that these rows see; the rows' own come last
    history: Tensor  # [heads, length] for dilution, [1, length] for selective; the leg brings it up to date
    cells: Cells | None  # None on the way to the window, where only the history counts


class Trace:
    """One layer's q [heads, length, head_dim] and k [kv_heads, length, head_dim], and its history at a few marks.

    The queries are cut into at most SPANS spans, so memory is linear in length, and a window starts from the mark
    before it. A selective key whose history is over `bound` at a mark is dead: it has weight 0 from there on.
    A converted model's `selector`, a q and a k [1, length, size], votes in head 0's place, and then `bound` is its
    cut-off, which holds for every query.

    Several jobs may take turns on one trace. A subclass does the arithmetic, in `_walk`.
    """

    SPANS: ClassVar[int]
    LEAST_SPAN: ClassVar[int]  # queries; spans are multiples of it

    def __init__(
        self, operator: str, q: Tensor, k: Tensor, bound: float = math.inf, selector: Sequence[Tensor] = ()
    ) -> None:
        self.operator, self.q, self.k, self.bound = operator, q, k, bound
        self.length, self.scale, self.group = q.shape[1], q.shape[2] ** -0.5, len(q) // len(k)
        self.selector, self.voters = selector, selector or (q[:1], k[:1])
        self.vote_scale = self.voters[0].shape[2] ** -0.5
        self.span = math.ceil(self.length / (self.SPANS * self.LEAST_SPAN)) * self.LEAST_SPAN
        self.spans = math.ceil(self.length / self.span)
        self._died_at = torch.full((self.length,), ALIVE, device=q.device)
        # Dilution has marks for each head. Selective has them for all keys, and for a walk that skips the dead.
        count = {"softmax": 0, "selective": 2, "dilution": len(q)}[operator]
        self._marks = [Marks(self.spans, self.length, q) for _ in range(count)]

    @property
    def nbytes(self) -> int:
        return sum(
            x.nbytes for x in (self.q, self.k, *self.selector, self._died_at, *(marks.table for marks in self._marks))
        )

    def pooled(self, view: View, heads: Sequence[int], grid: Grid) -> Work[Tensor]:
        """[heads, rows, columns] in float32. A key that comes after its query counts as 0 in every view."""
        shared = (self.operator, view) == ("selective", "history")  # all heads have the same F
        cells = Cells(grid, 1 if shared else len(heads), self.q.device)
        if grid.keys.start < grid.queries.stop and (self.operator, view) != ("softmax", "history"):
            yield from self._visit(grid.queries, "plain" if self.operator == "softmax" else view, heads, cells)
        return cells.finish(view).expand(len(heads), -1, -1)

    def died_at(self) -> Work[Tensor]:
        """[length]: the first query for which each key's F is over the bound, or ALIVE."""
        if self.bound < math.inf and max(marks.reached for marks in self._marks) < self.spans:
            yield from self._visit(range(self.length, self.length), "weights", [0], None)
        return self._died_at.where(self._died_at < self.length, ALIVE)

    def _visit(self, queries: range, view: View, heads: Sequence[int], cells: Cells | None) -> Work[None]:
        """Walk from the last mark before `queries` to their end, and leave marks on the way."""
        skip = (self.operator, view) == ("selective", "weights")
        chosen = [] if view == "plain" else heads if self.operator == "dilution" else [int(skip)]
        marks = [self._marks[each] for each in chosen]
        first = min([queries.start // self.span, *(each.reached for each in marks)])
        for index in range(first, math.ceil(queries.stop / self.span)):
            start, stop = index * self.span, min((index + 1) * self.span, self.length)
            history = torch.stack([each.table[index] for each in marks]) if marks else torch.empty(0)
            keys = torch.arange(stop, device=self.q.device)
            if skip:
                keys = keys[~(history[0, :stop] > self.bound)]
            edge, end = min(max(queries.start, start), stop), min(queries.stop, stop)
            for rows, target in (range(start, edge) if marks else range(0), None), (range(edge, end), cells):
                if rows:
                    yield from self._walk(Leg(view, heads, rows, keys[: len(keys) - stop + rows.stop], history, target))
            if end == stop:
                for each, row in zip(marks, history, strict=True):
                    each.record(index + 1, row)

    def _walk(self, leg: Leg) -> Work[None]:
        """Add the leg's rows to its cells, update its history, and note in `_died_at` the selective keys that die."""
        raise NotImplementedError
