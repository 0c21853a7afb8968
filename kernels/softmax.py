"""Ordinary causal attention, and the logits that all three operators start from."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def causal_logits(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """L [batch, heads, queries, keys], with -inf where the key comes after the query."""
    batch, heads, queries, head_dim = q.shape
    grouped = (q * scale).reshape(batch, k.shape[1], -1, head_dim)
    logits = (grouped @ k.mT).view(batch, heads, queries, -1)
    return hide_future(logits, -torch.inf)


def hide_future(scores: Tensor, value: float) -> Tensor:
    """Set scores [..., queries, keys] to `value`, in place, where the key comes after the query."""
    queries = scores.shape[-2]
    if queries > 1:
        future = torch.ones(queries, queries, dtype=torch.bool, device=scores.device).triu(1)
        scores[..., -queries:].masked_fill_(future, value)
    return scores


def mix_values(weights: Tensor, v: Tensor) -> Tensor:
    """weights [batch, heads, queries, keys] times v, whose heads may each serve a group of query heads."""
    batch, heads, queries, keys = weights.shape
    return (weights.reshape(batch, v.shape[1], -1, keys) @ v).view(batch, heads, queries, -1)


def softmax_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """PyTorch's fused attention, with the last query lined up with the last key."""
    queries, keys, grouped = q.shape[2], k.shape[2], q.shape[1] != k.shape[1]
    if queries in (1, keys):
        return scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=grouped)
    from torch.nn.attention.bias import causal_lower_right  # slow to import

    return scaled_dot_product_attention(q, k, v, causal_lower_right(queries, keys), enable_gqa=grouped)
