"""Selective attention in Triton: the launches, a span of queries at a time, and the autograd function.

Nothing here waits for the GPU. How many keys are alive is known only there, so the scratch and the grids
are sized for all of them, and programs with no work return at once.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from heedful.kernels.selective import heads, votes
from heedful.kernels.selective.bound import death_limit
from heedful.kernels.tiles import PAD, Tiling, aligned, round_up, row_dots, strided, tiling_for, token_major, widened

CHUNK = 1024  # queries that share a list of live keys
SCRATCH = 2**27  # float32 elements in a scratch matrix, unless PAD rows need more
PROGRAMS = 768  # that fill an H100 twice
SPLIT = 4096  # the fewest slots that are worth a split

TILINGS = {
    "count": {128: Tiling(64, 128, 4, 3), 256: Tiling(64, 128, 8, 2), 512: Tiling(32, 64, 4, 1)},
    "votes": {128: Tiling(64, 64, 4, 2), 256: Tiling(32, 64, 4, 2), 512: Tiling(32, 32, 4, 1)},
    "forward": {128: Tiling(64, 32, 4, 5), 256: Tiling(64, 32, 4, 2), 512: Tiling(32, 32, 4, 1)},
    "backward": {128: Tiling(64, 128, 8, 3), 256: Tiling(32, 64, 4, 2), 512: Tiling(16, 32, 4, 1)},
}


class Span(NamedTuple):
    first: int  # query
    chunk: int  # queries in a chunk
    chunks: int
    width: int  # slots in a list, if every key is alive


class Lists(NamedTuple):
    table: Tensor  # [batch, chunks + 1, width]: every key's history where each chunk starts, and at the end
    keys: Tensor  # [batch, chunks, width]
    old: Tensor  # [batch, chunks]: how many of a list's keys come before its chunk


def spans(batch: int, queries: int, past: int) -> Iterator[Span]:
    """Cut the queries into spans whose scratch fits SCRATCH. That keeps memory linear in length."""
    chunk = max(PAD, min(CHUNK, round_up(queries), SCRATCH // (batch * round_up(past + queries)) // PAD * PAD))
    first = 0
    while first < queries:
        rows = chunk
        while first + rows < queries and batch * (rows + chunk) * round_up(past + first + rows + chunk) <= SCRATCH:
            rows += chunk
        yield Span(first, chunk, rows // chunk, round_up(past + first + rows))
        first += rows


def live_lists(q: Tensor, k: Tensor, history: Tensor, limit: Tensor, span: Span, scale: float) -> Lists:
    """List the live keys of a span's chunks, and add its votes to `history` [batch, keys] in place."""
    (batch, _, queries, head_dim), past = q.shape, k.shape[2] - q.shape[2]
    history, tiling = history[:, : span.width], tiling_for(TILINGS["count"], q)
    table = history.new_zeros(batch, span.chunks + 1, span.width)
    table[:, 0, : history.shape[1]] = history
    votes.count_votes[batch * span.chunks, span.width // tiling.keys](
        strided(q), strided(k), table, queries, past, *span, scale, head_dim, **tiling.options
    )
    history.copy_(table.cumsum_(1)[:, -1, : history.shape[1]])
    keys = table.new_empty(batch, span.chunks, span.width, dtype=torch.int32)
    old = keys.new_empty(batch, span.chunks)
    votes.list_live[(batch * span.chunks,)](table, limit, keys, old, past, *span, BN=2048, num_warps=8)
    return Lists(table, keys, old)


def _new_scratch(q: Tensor, plan: list[Span]) -> Tensor:
    return q.new_empty(len(q) * max(span.chunks * span.chunk * span.width for span in plan), dtype=torch.float32)


def _attend_span(
    q: Tensor, k: Tensor, v: Tensor, lists: Lists, bias: Tensor, span: Span, scale: float, out: Tensor, lse: Tensor
) -> None:
    """Write the span's rows of `out` and `lse`. A few rows on a long cache fill the chip by splitting their lists."""
    (batch, n_heads, queries, head_dim), tiling = q.shape, tiling_for(TILINGS["forward"], q)
    rows = slice(span.first, span.first + span.chunks * span.chunk)
    out, lse = out[:, :, rows], lse[:, :, rows, None]
    pair = n_heads % 2 == 0 and q.itemsize == 2 and head_dim <= 64
    grid = batch * n_heads // (1 + pair), lse.shape[2] // tiling.rows
    splits = max(1, min(PROGRAMS // (grid[0] * grid[1]), span.width // SPLIT))
    outs, lses = (x if splits == 1 else lse.new_empty(batch * splits, *x.shape[1:]) for x in (out, lse))
    heads.forward[*grid, splits](
        strided(q), strided(k), strided(v), lists.keys, lists.old, bias, strided(outs), strided(lses),
        queries, k.shape[2] - queries, *span, scale, n_heads, n_heads // k.shape[1], pair, head_dim, **tiling.options,
    )  # fmt: skip
    if splits > 1:
        outs, lses = outs.unflatten(0, (batch, splits)), lses.unflatten(0, (batch, splits))
        top = lses.amax(1, keepdim=True).nan_to_num_(posinf=0)  # so that the padding's +inf stays
        masses = ((lses - top) * scale).exp_()
        total = masses.sum(1)
        lse.copy_(top[:, 0] + total.log() / scale)
        out.copy_((outs * masses[:, :, :, : out.shape[2]]).sum(1) / total[:, :, : out.shape[2]])


class _Selective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        history: Tensor,
        limit: Tensor,
        scale: float,
        measure: bool,
        grad: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        (batch, n_heads, queries, head_dim), past = q.shape, k.shape[2] - q.shape[2]
        # Under an attention sink the gradient is a small difference from the output, so keep that unrounded.
        out, lse = token_major(q, torch.float32 if grad else None), history.new_empty(batch, n_heads, round_up(queries))
        history, held = history.clone(), history.new_zeros(batch)
        plan = list(spans(batch, queries, past))
        kept: list[Tensor] = []
        bias, by_votes = _new_scratch(q, plan), tiling_for(TILINGS["votes"], q)
        for span in plan:
            lists, sizes = live_lists(q, k, history, limit, span, scale), (queries, past, *span, scale)
            votes.write_bias[batch * span.chunks, span.width // by_votes.keys](
                strided(q), strided(k), *lists, bias, held if measure else None, None, *sizes,
                head_dim, **by_votes.options,
            )  # fmt: skip
            _attend_span(q, k, v, lists, bias, span, scale, out, lse)
            if grad:
                kept.extend(lists)
        ctx.save_for_backward(q, k, v, out, lse, *kept)
        ctx.plan, ctx.scale = plan, scale
        return out.to(q.dtype), history, held

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_history: Tensor, d_held: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *kept = ctx.saved_tensors
        (batch, n_heads, queries, head_dim), past = q.shape, k.shape[2] - q.shape[2]
        d_out, d_history, d_held = aligned(d_out), d_history.clone(), d_held.contiguous()
        delta = row_dots(d_out, out)
        dq, dk, dv = (token_major(x, torch.float32).zero_() for x in (q, k, v))
        bias, d_bias = _new_scratch(q, ctx.plan), _new_scratch(q, ctx.plan)
        by_votes, tiling = tiling_for(TILINGS["votes"], q), tiling_for(TILINGS["backward"], q)
        for span in reversed(ctx.plan):
            lists, kept = Lists(*kept[-3:]), kept[:-3]
            sizes, grid = (queries, past, *span, ctx.scale), (batch * span.chunks, span.width // by_votes.keys)
            votes.write_bias[grid](
                strided(q), strided(k), *lists, bias, d_held, d_bias, *sizes, head_dim, **by_votes.options
            )
            heads.backward[n_heads, span.width // tiling.keys, batch * span.chunks](
                strided(q), strided(k), strided(v), strided(d_out), lse, delta, lists.keys, lists.old, bias, d_bias,
                strided(dq), strided(dk), strided(dv), *sizes, n_heads, n_heads // k.shape[1], head_dim,
                **tiling.options,
            )  # fmt: skip
            carried, later = d_history[:, : span.width], torch.zeros_like(lists.table)
            later[:, 0, : carried.shape[1]] = carried
            inputs = strided(q), strided(k), lists.keys, lists.old, d_bias, later, strided(dq), strided(dk), *sizes
            votes.backward_votes[grid](*inputs, head_dim, TOTALS=True, **by_votes.options)
            carried.copy_(later.cumsum_(1)[:, -1, : carried.shape[1]])
            votes.backward_votes[grid](*inputs, head_dim, TOTALS=False, **by_votes.options)
        del bias, d_bias
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), d_history, None, None, None, None


def attend(
    q: Tensor, k: Tensor, v: Tensor, history: Tensor, scale: float, skip: bool, keep: bool, measure: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """See `op.selective`. Finding the live keys counts every vote, so the history is whole even without `keep`."""
    head_dim, grad = q.shape[3], torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, history))
    q, k, v = (aligned(widened(x)) for x in (q, k, v))
    with torch.cuda.device_of(q):
        skip = skip and (q.shape[2] < k.shape[2] or q.shape[2] > CHUNK)  # a lone chunk has no older keys
        limit = death_limit(q, k, scale, row_dots) if skip else history.new_full((len(q),), torch.inf)
        out, history, held = _Selective.apply(q, k, v, history, limit, scale, measure, grad)
    return out[..., :head_dim], history, held
