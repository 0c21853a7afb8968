"""Ordinary causal attention, and the logits that all three operators start from."""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from heedful.kernels.linear import coarse, onednn, suits_onednn

BLOCK = 384  # the most rows of logits at a time in `_by_blocks`: queries × the heads of a group
SMALLEST = 2**22  # multiplications for a block's logits, below which the calls cost more than oneDNN saves
MOST_THREADS = 4  # a block is too little work for more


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
    if suits_onednn(q, k, v) and blocks_pay(q, k):
        return _by_blocks(q, k, v)
    if q.is_cpu and q.itemsize == 2 and blocks_pay(q, k) and not torch.cpu._is_amx_tile_supported():
        wide = q.float(), k.float(), v.float()  # without AMX, float32 blocks take a quarter less time
        if suits_onednn(*wide) and not torch.is_autocast_enabled("cpu"):
            return _by_blocks(*wide).to(q.dtype)
    if queries in (1, keys):
        return scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=grouped)
    if q.is_cpu:  # which has no kernel for this alignment, so the slow import below would gain nothing
        visible = torch.ones(queries, keys, dtype=torch.bool).tril_(keys - queries)
        return scaled_dot_product_attention(q, k, v, visible, enable_gqa=grouped)
    from torch.nn.attention.bias import causal_lower_right

    return scaled_dot_product_attention(q, k, v, causal_lower_right(queries, keys), enable_gqa=grouped)


def blocks_pay(q: Tensor, k: Tensor) -> bool:
    (_, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    is_large = queries > 16 and head_dim >= 64 and min(queries * heads // kv_heads, BLOCK) * keys * head_dim >= SMALLEST
    return is_large and not torch.compiler.is_compiling() and torch.get_num_threads() <= MOST_THREADS


def _by_blocks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The same on oneDNN's products, for a block of one key head's queries at a time."""
    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    group, size = heads // kv_heads, max(BLOCK // max(heads // kv_heads, 2), 32)
    rows = (q * head_dim**-0.5).unflatten(1, (kv_heads, group)).transpose(2, 3).flatten(0, 1).contiguous()
    k, v = (pad(part, (0, 0, 0, coarse(keys) - keys)).flatten(0, 1).contiguous() for part in (k, v))
    out = torch.empty_like(rows)  # [batch × kv_heads, queries, group, head_dim]
    for first in range(0, queries, size):
        last, past = min(first + size, queries), keys - queries + first
        seen = coarse(past + last - first)
        future = torch.ones(last - first, seen - past, dtype=torch.bool).triu_(1)[:, None]
        for head in range(len(rows)):
            logits = onednn(rows[head, first:last], k[head, :seen])
            logits[..., past:].masked_fill_(future, -torch.inf)
            out[head, first:last] = onednn(torch.softmax(logits, -1, out=logits), v[head, :seen].T)
    return out.view(batch, kv_heads, queries, group, head_dim).transpose(1, 2).flatten(2, 3).transpose(1, 2)
