"""Maps in PyTorch: a few whole rows at a time, with the operators' own steps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from heedful.kernels.dilution.chunked import shares
from heedful.kernels.dilution.reference import EPS
from heedful.kernels.inputs import sum_dtype
from heedful.kernels.maps.grid import Cells, View
from heedful.kernels.maps.trace import Marks, Trace, Work
from heedful.kernels.selective.chunked import penalties
from heedful.kernels.softmax import causal_logits, hide_future

ROWS = 64


class ChunkedTrace(Trace):
    SPANS, LEAST_SPAN = 64, 256

    def __init__(self, operator: str, q: Tensor, k: Tensor, bound: float = math.inf) -> None:
        super().__init__(operator, q.to(sum_dtype(q)), k.to(sum_dtype(q)), bound)
        # Selective has marks for the live keys, and for all of them. Dilution has marks for each head.
        count = {"softmax": 0, "selective": 2, "dilution": self.heads}[operator]
        self._marks = [Marks(self.spans, [self.length], q) for _ in range(count)]

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(marks.table.nbytes for marks in self._marks)

    def _fill(self, cells: Cells, view: View, heads: Sequence[int]) -> Work[None]:
        if self.operator == "selective" and view != "plain":
            yield from self._selective(cells.grid.queries, cells, heads, skip=view == "weights")
            return
        for place, head in enumerate(heads):
            if view == "plain":
                yield from self._plain(cells, head, slice(place, place + 1))
            else:
                yield from self._dilution(cells, view, head, slice(place, place + 1))

    def _find_deaths(self) -> Work[None]:
        if max(marks.reached for marks in self._marks) < self.spans:
            yield from self._selective(range(self.length, self.length), None, [], skip=True)

    def _plain(self, cells: Cells, head: int, place: slice) -> Work[None]:
        q, k = self._head(head)
        for first, last in _chunks(cells.grid.queries):
            weights = causal_logits(q[:, :, first:last], k[:, :, :last], self.scale).softmax(-1)
            cells.add_tile(weights[0], first, 0, place)
            yield

    def _dilution(self, cells: Cells, view: View, head: int, place: slice) -> Work[None]:
        (q, k), marks, queries = self._head(head), self._marks[head], cells.grid.queries
        for index in self._spans_to(queries, marks):
            history = marks.table[index].clone()
            for first, last in _chunks(self._rows(index)):
                if first >= queries.stop:
                    return
                seen = history[None, None, :last]
                share, total, seen[:] = shares(q[:, :, first:last], k[:, :, :last], seen, self.scale)
                if last > queries.start and view == "history":
                    cells.add_tile(hide_future(total[0].log_(), 0), first, 0, place)
                elif last > queries.start:
                    cells.add_tile(share[0].div_(share[0].sum(-1, keepdim=True) + EPS), first, 0, place)
                yield
            marks.record(index + 1, history)

    def _selective(self, queries: range, cells: Cells | None, heads: Sequence[int], *, skip: bool) -> Work[None]:
        """Weights, which `skip` the dead keys, or else F, which grows for them too."""
        marks = self._marks[skip]
        for index in self._spans_to(queries, marks):
            history, rows = marks.table[index].clone(), self._rows(index)
            keys = self._live(history, rows.stop) if skip else torch.arange(rows.stop, device=history.device)
            k = self.k.index_select(1, keys) if len(keys) < rows.stop else self.k
            votes = history[keys]
            for first, last in _chunks(rows):
                if first >= queries.stop:
                    return
                count = len(keys) - (rows.stop - last)  # the span's own keys end the list
                q, before = self.q[:, first:last], votes[None, :count]
                f, after = penalties(q[None], k[None, :, :count], before, self.scale)
                if index >= marks.reached:
                    dying = ((after > self.bound) & (before <= self.bound))[0].nonzero()[:, 0]
                    self._died_at[keys[dying]] = last - (f[0, 0][:, dying].nan_to_num(posinf=0) > self.bound).sum(0)
                before[:] = after
                if cells and last > queries.start:
                    tile = self._weights(q, k[:, :count], f[0, 0], heads) if skip else hide_future(f[0], 0)
                    cells.add_tile(tile, first, keys[:count])
                yield
            history[keys] = votes
            marks.record(index + 1, history)

    def _weights(self, q: Tensor, k: Tensor, f: Tensor, heads: Sequence[int]) -> Tensor:
        weights = f.new_empty(len(heads), *f.shape)
        for out, head in zip(weights, heads, strict=True):
            logits = torch.addmm(f, q[head], k[head * len(k) // len(q)].T, beta=-1, alpha=self.scale)
            torch.softmax(logits, -1, out=out)
        return weights

    def _spans_to(self, queries: range, marks: Marks) -> range:
        """From the last known mark before `queries` to their end."""
        return range(min(queries.start // self.span, marks.reached), math.ceil(queries.stop / self.span))

    def _head(self, head: int) -> tuple[Tensor, Tensor]:
        """Its q and k as [1, 1, length, head_dim]."""
        return self.q[head][None, None], self.k[head * len(self.k) // self.heads][None, None]


def _chunks(rows: range) -> list[tuple[int, int]]:
    return [(first, min(first + ROWS, rows.stop)) for first in rows[::ROWS]]
