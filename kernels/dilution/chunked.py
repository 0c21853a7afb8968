"""Dilution attention in PyTorch, a chunk of queries at a time."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful.kernels.chunks import run_chunk, running_sum
from heedful.kernels.dilution.reference import EPS
from heedful.kernels.linear import coarse, onednn, suits_onednn
from heedful.kernels.softmax import blocks_pay, causal_logits, mix_values

CHUNK = 64
BLOCK, RUN = 128, 8  # queries at a time in `_by_blocks`, and in each of the runs that it sums side by side
APART = 1024  # keys from which a CPU takes the heads one by one, so that a chunk's matrices stay in its cache


def shares(q: Tensor, k: Tensor, history: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """For a few queries: their shares p / (c + EPS), c + EPS itself, and the history after them.

    The first two are [batch, heads, queries, keys]. `history` is [batch, heads, keys] and covers every key.
    """
    p = causal_logits(q, k, scale).softmax(-1)
    total = running_sum(history + EPS, p, inclusive=True)
    return p / total, total, history + p.sum(-2)


def attend(q: Tensor, k: Tensor, v: Tensor, history: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the history of every key after the last query."""
    dtype, past, group = q.dtype, k.shape[2] - q.shape[2], q.shape[1] // k.shape[1]
    if suits_onednn(q, k, v, history) and blocks_pay(q, k):
        return _by_blocks(q, k, v, history, scale)
    if q.is_cpu and q.shape[1] > 1 and q.shape[2] >= CHUNK and k.shape[2] >= APART:
        heads = [
            attend(q[:, h, None], k[:, h // group, None], v[:, h // group, None], history[:, h, None], scale)
            for h in range(q.shape[1])
        ]
        return torch.cat([out for out, _ in heads], 1), torch.cat([after for _, after in heads], 1)
    q, k, v = (x.to(history.dtype) for x in (q, k, v))
    if q.shape[2] > CHUNK:  # or else every chunk's matmul makes its own copy
        k, v = k.contiguous(), v.contiguous()
    outs = []
    for first in range(0, q.shape[2], CHUNK):
        rows = q[:, :, first : first + CHUNK]
        seen = past + first + rows.shape[2]
        inputs = rows, k[:, :, :seen], v[:, :, :seen], history[..., :seen], scale
        out, after = run_chunk(_chunk, *inputs, alone=q.shape[2] <= CHUNK)
        history = torch.cat([after, history[..., seen:]], -1)
        outs.append(out)
    return torch.cat(outs, 2).to(dtype), history


def _chunk(q: Tensor, k: Tensor, v: Tensor, history: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    share, _, after = shares(q, k, history, scale)
    return mix_values(share, v) / (share.sum(-1, keepdim=True) + EPS), after


def _by_blocks(q: Tensor, k: Tensor, v: Tensor, history: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """`attend` without gradients: on oneDNN's products, and in place on one head's block of logits."""
    (batch, heads, queries, _), keys, group = q.shape, k.shape[2], q.shape[1] // k.shape[1]
    q = pad(q * scale, (0, 0, 0, -queries % RUN)).flatten(0, 1).contiguous()
    k, v = (pad(part, (0, 0, 0, coarse(keys) - keys)).flatten(0, 1).contiguous() for part in (k, v))
    out, history = torch.empty_like(q), pad(history, (0, coarse(keys) - keys)).flatten(0, 1).clone()
    for head, first in itertools.product(range(len(q)), range(0, queries, BLOCK)):
        count, past = min(BLOCK, queries - first), keys - queries + first
        seen = coarse(past + count)
        p = onednn(q[head, first : first + BLOCK], k[head // group, :seen])
        p[:, past:].masked_fill_(torch.ones(len(p), seen - past, dtype=torch.bool).triu_(1), -torch.inf)
        torch.softmax(p, -1, out=p)[count:] = 0
        runs = p.view(-1, RUN, seen)
        demands = runs.sum(1)
        total = running_sum(history[head, :seen] + EPS, demands, inclusive=False)
        history[head, :seen] += demands.sum(0)
        for rows in runs.unbind(1):
            rows /= total.add_(rows)
        out[head, first : first + BLOCK] = onednn(p, v[head // group, :seen].T) / (p.sum(-1, keepdim=True) + EPS)
    return out[:, :queries].unflatten(0, (batch, heads)), history[:, :keys].unflatten(0, (batch, heads))
