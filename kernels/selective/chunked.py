"""Selective attention in PyTorch: a chunk of queries at a time, over the keys that are still alive."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from heedful.kernels.chunks import run_chunk, running_sum
from heedful.kernels.selective.bound import death_limit, extremes
from heedful.kernels.selective.call import Call
from heedful.kernels.softmax import hide_future

CHUNK = 128


def penalties(q: Tensor, k: Tensor, history: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """F [batch, 1, queries, keys] for a few queries, and the history [batch, keys] after them.

    `history` covers every key, and key 0 is position 0. F is +inf where the key comes after the query.
    """
    queries, keys = q.shape[2], k.shape[2]
    votes = (q[:, 0] * scale) @ k[:, 0].mT
    votes[..., 0] = 0
    votes[..., keys - queries :].tril_(-1)
    votes = votes.relu_()
    f = running_sum(history, votes, inclusive=False)
    return hide_future(f, torch.inf).unsqueeze(1), f[:, -1] + votes[:, -1]


def attend(call: Call, history: Tensor, skip: bool, keep: bool, measure: bool) -> tuple[Tensor, Tensor, Tensor]:
    """See `op.selective`. Under `torch.compile`, which wants fixed shapes, it skips nothing."""
    queries, past = call.q.shape[2], call.k.shape[2] - call.q.shape[2]
    skip = skip and not torch.compiler.is_compiling()
    limit = None
    if skip:
        found = extremes(call.q.detach(), call.k.detach(), history.detach())
        limit = death_limit(found, call.scale, past + queries, call.q.dtype, call.cutoff)
    q, k, v, voter_q, voter_k = (x.to(history.dtype) for x in (*call[:3], *(x[:, :1] for x in call.voters)))
    settings = call.scale, call.vote_scale, call.cutoff, call.fade if measure else None
    outs, held = [], history.new_zeros(len(q))
    for first in range(0, queries, CHUNK):
        rows, voting = q[:, :, first : first + CHUNK], voter_q[:, :, first : first + CHUNK]
        seen = past + first + rows.shape[2]
        live: Tensor | slice = slice(seen)
        if limit is not None and (dead := (history[:, :seen] > limit[:, None]).all(0)).any():
            dead[0] = False  # `penalties` knows position 0 by its place
            live = (~dead).nonzero()[:, 0]
        inputs = rows, k, v, voting, voter_k, history, live, *settings
        out, after, memory = run_chunk(_chunk, *inputs, alone=queries <= CHUNK)
        history = history.clone()
        history[:, live] = after
        if keep and isinstance(live, Tensor):  # later queries may have larger norms, so the dead still get votes
            history[:, :seen] += dead * ((voting[:, 0] * call.vote_scale) @ voter_k[:, 0, :seen].mT).relu_().sum(1)
        outs.append(out)
        if memory is not None:
            held = held + memory
    return torch.cat(outs, 2).to(call.q.dtype), history, held


def _chunk(
    q: Tensor, k: Tensor, v: Tensor, voter_q: Tensor, voter_k: Tensor, history: Tensor, live: Tensor | slice,
    scale: float, vote_scale: float, cutoff: float | None, fade: float | None,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    k, v = k[:, :, live], v[:, :, live]
    f, after = penalties(voter_q, voter_k[:, :, live], history[:, live], vote_scale)
    bias = -f if cutoff is None else torch.where(f > cutoff, -torch.inf, -f)
    out = scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    return out, after, None if fade is None else (1 - f / fade).relu().sum((1, 2, 3))
