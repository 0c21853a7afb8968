"""Dilution attention in PyTorch, a chunk of queries at a time."""

import torch
from torch import Tensor

from heedful.kernels.chunks import run_chunk, running_sum
from heedful.kernels.dilution.reference import EPS
from heedful.kernels.softmax import causal_logits, mix_values

CHUNK = 64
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
