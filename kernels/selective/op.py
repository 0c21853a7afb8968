"""The public selective operator."""

from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from heedful.kernels.inputs import checked, is_fused, starting_history
from heedful.kernels.selective import chunked


class Result(NamedTuple):
    out: Tensor
    history: Tensor  # [batch, keys], if `keep`
    held: Tensor  # [batch], if `measure`: the sum of relu(1 - F / 16) over each query's visible keys


def selective(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    history: Tensor | None = None,
    *,
    skip: bool = True,
    keep: bool = False,
    measure: bool = False,
) -> Result:
    """`selective_attention`, with what training and caches need beside the output. All of it is differentiable."""
    q, k, v = checked(q, k, v)
    history, scale = starting_history(history, q, k, per_head=False), q.shape[3] ** -0.5
    if keep and torch.is_grad_enabled() and (q.requires_grad or k.requires_grad):
        skip = False  # a gradient that comes back through the history reaches the votes on dead keys too
    attend = chunked.attend
    if is_fused(q):
        from heedful.kernels.selective.fused import attend
    with torch.autocast(q.device.type, enabled=False):
        return Result(*attend(q, k, v, history, scale, skip, keep, measure))


@overload
def selective_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    history: Tensor | None = None,
    return_history: Literal[False] = False,
    skip: bool = True,
) -> Tensor: ...
@overload
def selective_attention(
    q: Tensor, k: Tensor, v: Tensor, *, history: Tensor | None = None, return_history: Literal[True], skip: bool = True
) -> tuple[Tensor, Tensor]: ...
def selective_attention(
    q: Tensor, k: Tensor, v: Tensor, *, history: Tensor | None = None, return_history: bool = False, skip: bool = True
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention softmax(L - F), where F sums the votes relu(L) that earlier queries of head 0 cast.

    Args:
        q: [batch, heads, queries, head_dim].
        k, v: [batch, kv_heads, keys, head_dim]: any cached keys, then one per query. Key 0 gets no votes.
        history: [batch, keys - queries], the votes on the cached keys so far.
        return_history: also return the float32 history [batch, keys] after the last query.
        skip: leave out dead keys, which together hold under 2^-16 of a row's weight (2^-24 in float32).

    Returns:
        The output, shaped like q.
    """
    result = selective(q, k, v, history, skip=skip, keep=return_history)
    return (result.out, result.history) if return_history else result.out
