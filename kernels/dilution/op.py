"""The public dilution operator."""

from typing import Literal, overload

import torch
from torch import Tensor

from heedful.kernels.dilution import chunked
from heedful.kernels.inputs import checked, is_fused, own_history, starting_history


@overload
def dilution_attention(
    q: Tensor, k: Tensor, v: Tensor, *, history: Tensor | None = None, return_history: Literal[False] = False
) -> Tensor: ...
@overload
def dilution_attention(
    q: Tensor, k: Tensor, v: Tensor, *, history: Tensor | None = None, return_history: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def dilution_attention(
    q: Tensor, k: Tensor, v: Tensor, *, history: Tensor | None = None, return_history: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention in which each softmax weight is divided by all the demand on its key so far.

    Args:
        q: [batch, heads, queries, head_dim].
        k, v: [batch, kv_heads, keys, head_dim]: any cached keys, then one per query.
        history: [batch, heads, keys - queries], the demand on the cached keys so far.
        return_history: also return the float32 history [batch, heads, keys] after the last query.

    Returns:
        The output, shaped like q.
    """
    q, k, v = checked(q, k, v)
    history = starting_history(history, q, k, per_head=True)
    if is_fused(q):
        from heedful.kernels.dilution.fused import attend

        out, history = attend(q, k, v, history, q.shape[3] ** -0.5)
    else:
        with torch.autocast(q.device.type, enabled=False):
            out, history = chunked.attend(q, k, v, own_history(history, q, k, per_head=True), q.shape[3] ** -0.5)
    return (out, history) if return_history else out
