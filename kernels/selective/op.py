"""The public selective operator."""

from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from heedful.kernels.inputs import MAX_HEAD_DIM, checked, is_fused, own_history, starting_history
from heedful.kernels.selective import chunked
from heedful.kernels.selective.call import Call


class Result(NamedTuple):
    out: Tensor
    history: Tensor  # [batch, keys], if `keep`
    held: Tensor  # [batch], if `measure`: the sum of relu(1 - F / fade) over each query's visible keys


def selective(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    history: Tensor | None = None,
    *,
    selector: tuple[Tensor, Tensor] | None = None,
    cutoff: float | None = None,
    skip: bool = True,
    keep: bool = False,
    measure: bool = False,
) -> Result:
    """`selective_attention`, with a result of one shape whatever is asked for. All of it is differentiable."""
    q, k, v = checked(q, k, v)
    if cutoff is not None and not cutoff > 0:
        raise ValueError(f"cutoff must be above 0; got {cutoff}")
    history = starting_history(history, q, k, per_head=False)
    voter = (q, k) if selector is None else _checked_selector(selector, q, k)
    selector_q, selector_k = (None, None) if selector is None else voter
    scale, vote_scale = q.shape[3] ** -0.5, voter[0].shape[3] ** -0.5
    call = Call(q, k, v, selector_q, selector_k, scale, vote_scale, None if cutoff is None else float(cutoff))
    if keep and torch.is_grad_enabled() and any(x.requires_grad for x in voter):
        skip = False  # a gradient that comes back through the history reaches the votes on dead keys too
    if is_fused(q):
        from heedful.kernels.selective.fused import attend

        return Result(*attend(call, history, skip, keep, measure))
    with torch.autocast(q.device.type, enabled=False):
        return Result(*chunked.attend(call, own_history(history, q, k, per_head=False), skip, keep, measure))


def _checked_selector(selector: tuple[Tensor, Tensor], q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The selector as one more head, of the others' type."""
    size = selector[0].shape[-1]
    shapes = [[*x.shape] for x in selector]
    if shapes != [[len(q), q.shape[2], size], [len(q), k.shape[2], size]] or not 0 < size <= MAX_HEAD_DIM:
        raise ValueError(
            f"selector must be a pair [{len(q)}, {q.shape[2]}, size] and [{len(q)}, {k.shape[2]}, size], "
            f"with a size of at most {MAX_HEAD_DIM}; got {shapes}"
        )
    if any(x.device != q.device for x in selector):
        raise ValueError(f"the selector must be on {q.device}; got {selector[0].device} and {selector[1].device}")
    return selector[0].to(q.dtype)[:, None], selector[1].to(q.dtype)[:, None]


class _Options(TypedDict, total=False):
    history: Tensor | None
    selector: tuple[Tensor, Tensor] | None
    cutoff: float | None
    skip: bool


@overload
def selective_attention(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[_Options]) -> Tensor: ...
@overload
def selective_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_history: Literal[True],
    return_memory: bool = False,
    **options: Unpack[_Options],
) -> tuple[Tensor, ...]: ...
@overload
def selective_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_history: bool = False,
    return_memory: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, ...]: ...
@overload
def selective_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_history: bool = False,
    return_memory: bool = False,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, ...]: ...
def selective_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    history: Tensor | None = None,
    selector: tuple[Tensor, Tensor] | None = None,
    cutoff: float | None = None,
    skip: bool = True,
    return_history: bool = False,
    return_memory: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Causal attention softmax(L - F), where F sums the votes relu(L) that earlier queries of head 0 cast.

    Args:
        q: [batch, heads, queries, head_dim].
        k, v: [batch, kv_heads, keys, head_dim]: any cached keys, then one per query. Key 0 gets no votes.
        history: [batch, keys - queries], the votes on the cached keys so far.
        selector: the q [batch, queries, size] and k [batch, keys, size] of a head that votes in head 0's place.
        cutoff: a key has no weight once its F is above this.
        skip: leave out dead keys, which together hold under 2^-16 of a row's weight (2^-24 in float32).
        return_history: also return the float32 history [batch, keys] after the last query.
        return_memory: also return the memory loss [batch], the mean of relu(1 - F / min(16, cutoff)).

    Returns:
        The output, shaped like q, or a tuple of it and what else was asked for.
    """
    out, after, held = selective(
        q, k, v, history, selector=selector, cutoff=cutoff, skip=skip, keep=return_history, measure=return_memory
    )
    extras = [after] if return_history else []
    if return_memory:
        queries, keys = q.shape[2], k.shape[2]
        extras.append(held / (queries * (keys - (queries - 1) / 2)))
    return (out, *extras) if extras else out
