"""Attention maps the slow, obvious way: the whole matrix in float64, then pooled cell by cell."""

import torch

from heedful.kernels.dilution import reference as dilution
from heedful.kernels.selective import reference as selective

VIEWS = ["weights", "plain", "history"]


def defined(operator, q, k, view):
    """[heads, length, length], for q [heads, length, head_dim] and k [kv_heads, length, head_dim]."""
    q, k = q[None].double(), k[None].double()
    plain = dilution.demand(q, k)
    if view == "plain" or operator == "softmax":
        return plain[0] * (view != "history")
    if view == "weights":
        return {"selective": selective, "dilution": dilution}[operator].weights(q, k)[0]
    f = selective.history(q, k)[..., :-1, :] if operator == "selective" else (plain.cumsum(-2) + dilution.EPS).log()
    return f.expand_as(plain)[0].tril()


def pooled(whole, grid, view):
    window = whole[..., grid.queries.start : grid.queries.stop, grid.keys.start : grid.keys.stop]
    rows = torch.stack([cell.mean(-2) for cell in window.split(grid.pooling, -2)], -2)
    return torch.stack(
        [cell.mean(-1) if view == "history" else cell.sum(-1) for cell in rows.split(grid.pooling, -1)], -1
    )


def drain(work):
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value
