"""Selective attention in PyTorch: a chunk of queries at a time, over the keys that are still alive."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from heedful.kernels.chunks import run_chunk, running_sum
from heedful.kernels.selective.bound import FADE, death_limit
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


def attend(
    q: Tensor, k: Tensor, v: Tensor, history: Tensor, scale: float, skip: bool, keep: bool, measure: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """See `op.selective`."""
    dtype, past = q.dtype, k.shape[2] - q.shape[2]
    limit = death_limit(q, k, scale) if skip else None
    q, k, v = (x.to(history.dtype) for x in (q, k, v))
    outs, held = [], history.new_zeros(len(q))
    for first in range(0, q.shape[2], CHUNK):
        rows = q[:, :, first : first + CHUNK]
        seen = past + first + rows.shape[2]
        live: Tensor | slice = slice(seen)
        if limit is not None and (dead := (history[:, :seen] > limit[:, None]).all(0)).any():
            dead[0] = False  # `penalties` knows position 0 by its place
            live = (~dead).nonzero()[:, 0]
        out, after, memory = run_chunk(_chunk, rows, k, v, history, live, scale, measure, alone=q.shape[2] <= CHUNK)
        history = history.clone()
        history[:, live] = after
        if keep and isinstance(live, Tensor):  # later queries may have larger norms, so the dead still get votes
            history[:, :seen] += dead * ((rows[:, 0] * scale) @ k[:, 0, :seen].mT).relu_().sum(1)
        outs.append(out)
        if memory is not None:
            held = held + memory
    return torch.cat(outs, 2).to(dtype), history, held


def _chunk(
    q: Tensor, k: Tensor, v: Tensor, history: Tensor, live: Tensor | slice, scale: float, measure: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    k, v = k[:, :, live], v[:, :, live]
    f, after = penalties(q, k, history[:, live], scale)
    out = scaled_dot_product_attention(q, k, v, -f, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    return out, after, (1 - f / FADE).relu().sum((1, 2, 3)) if measure else None
