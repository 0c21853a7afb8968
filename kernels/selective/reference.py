"""The definition, with the whole queries-by-keys matrix. Feed it float64 to get the truth."""

import math

from torch import Tensor
from torch.nn.functional import pad

from heedful.kernels.softmax import causal_logits, mix_values


def history(q: Tensor, k: Tensor) -> Tensor:
    """F [batch, 1, length + 1, length]. Row i holds the votes of the queries before i."""
    votes = causal_logits(q[:, :1], k[:, :1], q.shape[-1] ** -0.5).relu().tril(-1)  # never on itself
    votes = pad(votes[..., 1:], (1, 0))  # nor on position 0
    return pad(votes.cumsum(-2), (0, 0, 1, 0))


def weights(q: Tensor, k: Tensor, selector: tuple[Tensor, Tensor] | None = None, cutoff: float = math.inf) -> Tensor:
    f = (history(q, k) if selector is None else history(selector[0][:, None], selector[1][:, None]))[..., :-1, :]
    return (causal_logits(q, k, q.shape[-1] ** -0.5) - f.masked_fill(f > cutoff, math.inf)).softmax(-1)


def attention(
    q: Tensor, k: Tensor, v: Tensor, selector: tuple[Tensor, Tensor] | None = None, cutoff: float = math.inf
) -> Tensor:
    return mix_values(weights(q, k, selector, cutoff), v)
