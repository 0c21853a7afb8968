"""Selective attention in Triton, as one differentiable operator.

Nothing here waits for the GPU, so calls fit in `torch.compile` and in CUDA graphs.
"""

from typing import Any

import torch
from torch import Tensor

from heedful.kernels.custom import differentiable
from heedful.kernels.inputs import own_history
from heedful.kernels.rows import row_dots
from heedful.kernels.selective import backward, forward
from heedful.kernels.selective.call import Call
from heedful.kernels.selective.extremes import death_limit, extremes
from heedful.kernels.selective.lists import Layout, Lists
from heedful.kernels.tiles import aligned, narrowed, round_up, token_major, widened

Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def attend(call: Call, history: Tensor | None, skip: bool, keep: bool, measure: bool) -> tuple[Tensor, Tensor, Tensor]:
    """See `op.selective`."""
    tensors = [None if x is None else widened(x) for x in call[:5]]
    out, after, held = _operator(*tensors, *call[5:], history, skip, keep, measure)
    return narrowed(out, call.q), after, held


def _call(*arguments: Any) -> Call:
    return Call._make(aligned(x) if isinstance(x, Tensor) else x for x in arguments)


def _results(q: Tensor, k: Tensor, history: Tensor | None, skip: bool, grad: bool) -> Results:
    """out, history and held, then what the backward pass needs: lse, the output's rounding error and the lists.

    Under an attention sink the gradient is a small difference from the output, so that must be known exactly.
    """
    batch, heads, queries, _ = q.shape
    after = own_history(history, q, k, per_head=False)
    lse = after.new_empty(batch, heads, round_up(queries))
    rest = token_major(q) if grad and q.itemsize == 2 else q.new_empty(0)
    lists = Lists.empty(after, Layout.of(queries if grad else 0, k.shape[2], skip))
    return token_major(q), after, after.new_zeros(batch), lse, rest, *lists


def _forward(
    q: Tensor, k: Tensor, v: Tensor, selector_q: Tensor | None, selector_k: Tensor | None,
    scale: float, vote_scale: float, cutoff: float | None,
    history: Tensor | None, skip: bool, keep: bool, measure: bool, grad: bool,
) -> Results:  # fmt: skip
    call, queries = _call(q, k, v, selector_q, selector_k, scale, vote_scale, cutoff), q.shape[2]
    out, after, held, lse, rest, *kept = results = _results(q, k, history, skip, grad)
    outputs, span = [out, lse, rest] if rest.numel() else [out, lse], queries if grad else forward.span_of(call)
    if skip:
        limit = death_limit(extremes(call.q, call.k, after), scale, k.shape[2], q.dtype, cutoff)
    else:
        limit = torch.full_like(held, torch.inf)
    for first in range(0, queries, span):
        part, rows = call, outputs
        if span < queries:
            part, rows = call.rows(first, span), [x[:, :, first : first + span] for x in outputs]
        layout = Layout.of(part.q.shape[2], part.k.shape[2], skip)
        lists = Lists(*kept) if grad else Lists.empty(after, layout)
        forward.run(part, layout, lists, after, limit, keep, rows, held if measure else None)
    return results


def _backward(
    q: Tensor, k: Tensor, v: Tensor, selector_q: Tensor | None, selector_k: Tensor | None,
    scale: float, vote_scale: float, cutoff: float | None,
    history: Tensor | None, skip: bool, keep: bool, measure: bool, grad: bool,
    out: Tensor, lse: Tensor, rest: Tensor, keys: Tensor, before: Tensor, counts: Tensor,
    d_out: Tensor, d_history: Tensor | None, d_held: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    call, d_out = _call(q, k, v, selector_q, selector_k, scale, vote_scale, cutoff), aligned(d_out)
    layout, d_held = Layout.of(q.shape[2], k.shape[2], skip), None if d_held is None else d_held.contiguous()
    delta = row_dots(d_out, out, rest if rest.numel() else None)
    *grads, d_start = backward.run(call, layout, Lists(keys, before, counts), lse, delta, d_out, d_history, d_held)
    return grads if history is None else [*grads, d_start.clone(memory_format=torch.contiguous_format)]


def _fake_forward(*arguments: Any) -> Results:
    return _results(arguments[0], arguments[1], arguments[8], arguments[9], arguments[12])


def _fake_backward(*arguments: Any) -> list[Tensor]:
    grads, history = [token_major(x) for x in arguments[:5] if x is not None], arguments[8]
    return grads if history is None else [*grads, history.new_empty(history.shape)]


_operator = differentiable("selective", _forward, _backward, (_fake_forward, _fake_backward), results=3)
