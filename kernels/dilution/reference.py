"""The definition, with the whole queries-by-keys matrix. Feed it float64 to get the truth."""

from torch import Tensor

from heedful.kernels.softmax import causal_logits, mix_values

EPS = 1e-9


def demand(q: Tensor, k: Tensor) -> Tensor:
    """p [batch, heads, length, length]: what each query asks of each key."""
    return causal_logits(q, k, q.shape[-1] ** -0.5).softmax(-1)


def weights(q: Tensor, k: Tensor) -> Tensor:
    p = demand(q, k)
    share = p / (p.cumsum(-2) + EPS)  # the sum includes the query itself
    return share / (share.sum(-1, keepdim=True) + EPS)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return mix_values(weights(q, k), v)
