"""Maps in PyTorch: a few whole rows at a time, with the operators' own steps."""

from collections.abc import Iterator

import torch
from torch import Tensor

from heedful.kernels.dilution.chunked import shares
from heedful.kernels.dilution.reference import EPS
from heedful.kernels.maps.trace import Leg, Trace, Work
from heedful.kernels.selective.chunked import penalties
from heedful.kernels.softmax import causal_logits, hide_future

ROWS = 64


class ChunkedTrace(Trace):
    SPANS, LEAST_SPAN = 64, 256

    def _walk(self, leg: Leg) -> Work[None]:
        if self.operator == "selective" and leg.view != "plain":
            yield from self._selective(leg)
            return
        for place, head in enumerate(leg.heads):
            for first, last in _chunks(leg.rows):
                q, k = self.q[None, None, head, first:last], self.k[None, None, head // self.group, :last]
                if leg.view == "plain":
                    tile = causal_logits(q, k, self.scale).softmax(-1)
                else:
                    tile = self._dilution(leg, q, k, leg.history[None, None, place, :last])
                if leg.cells:
                    leg.cells.add(tile[0], first, leg.keys[:last], place)
                yield

    def _dilution(self, leg: Leg, q: Tensor, k: Tensor, history: Tensor) -> Tensor:
        share, total, history[:] = shares(q, k, history, self.scale)
        if leg.view == "history":
            return hide_future(total.log_(), 0)
        return share.div_(share.sum(-1, keepdim=True) + EPS)

    def _selective(self, leg: Leg) -> Work[None]:
        voter_q, voter_k = self.voters
        k, voter_k = (x.index_select(1, leg.keys) if len(leg.keys) < leg.rows.stop else x for x in (self.k, voter_k))
        history = leg.history[:, leg.keys]
        for first, last in _chunks(leg.rows):
            count = len(leg.keys) - (leg.rows.stop - last)
            q, keys, before = self.q[:, first:last], leg.keys[:count], history[:, :count]
            f, after = penalties(voter_q[None, :, first:last], voter_k[None, :, :count], before, self.vote_scale)
            f = f[0, 0]
            dying = ((after > self.bound) & (before <= self.bound))[0].nonzero()[:, 0]
            self._died_at[keys[dying]] = last - (f[:, dying].nan_to_num(posinf=0) > self.bound).sum(0)
            if leg.cells and leg.view == "history":
                leg.cells.add(hide_future(f, 0)[None], first, keys)
            elif leg.cells:
                f = f.masked_fill(f > self.bound, torch.inf) if self.selector else f
                weights = f.new_empty(len(leg.heads), *f.shape)
                for out, head in zip(weights, leg.heads, strict=True):
                    torch.addmm(f, q[head], k[head // self.group, :count].T, beta=-1, alpha=self.scale, out=out)
                    torch.softmax(out, -1, out=out)
                leg.cells.add(weights, first, keys)
            before[:] = after  # only now, since one row's F is a view of it
            yield
        leg.history[:, leg.keys] = history


def _chunks(rows: range) -> Iterator[tuple[int, int]]:
    return ((first, min(first + ROWS, rows.stop)) for first in rows[::ROWS])
