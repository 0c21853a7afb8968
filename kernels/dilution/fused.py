"""Dilution attention in Triton, forward and backward: the buffers and the launches."""

from typing import Any

import torch
from torch import Tensor

from heedful.kernels.custom import differentiable
from heedful.kernels.dilution import passes
from heedful.kernels.dilution.reference import EPS
from heedful.kernels.fragments import drain, new_sums
from heedful.kernels.inputs import own_history
from heedful.kernels.rows import row_dots
from heedful.kernels.tiles import (
    PAD,
    Tiling,
    aligned,
    narrowed,
    round_up,
    splits_for,
    strided,
    tiling_for,
    token_major,
    widened,
)

TILINGS = {
    "normalise": {128: Tiling(64, 64, 4, 3), 256: Tiling(128, 64, 8, 3), 512: Tiling(32, 32, 4, 1)},
    "forward": {128: Tiling(64, 128, 4, 3), 256: Tiling(64, 64, 4, 2), 512: Tiling(16, 32, 4, 1)},
    "recording": {128: Tiling(64, 128, 4, 3), 256: Tiling(32, 128, 4, 3), 512: Tiling(16, 32, 4, 1)},
    "backward": {
        128: Tiling(64, 64, 4, 4),
        256: Tiling(32, 128, 8, 3),
        512: Tiling(16, 32, 4, 1),
        1024: Tiling(16, 16, 4, 1),
    },
    "pull": {128: Tiling(64, 64, 4, 3, registers=128), 256: Tiling(64, 128, 8, 3), 512: Tiling(32, 32, 4, 1)},
}  # "recording" is the forward pass when a backward pass will follow, and must have the same rows

Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def attend(q: Tensor, k: Tensor, v: Tensor, history: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the history of every key after the last query."""
    out, history = _operator(widened(q), widened(k), widened(v), history, scale)
    return narrowed(out, q), history


def _tiling(name: str, q: Tensor) -> Tiling:
    return tiling_for(TILINGS[name], q)


def _launch(kernel: Any, name: str, q: Tensor, k: Tensor, scale: float, *buffers: Any, splits: int = 1) -> None:
    """Every kernel takes q, k, its buffers and the same sizes. All but the first run over blocks of keys."""
    (batch, heads, queries, head_dim), keys, tiling = q.shape, k.shape[2], _tiling(name, q)
    blocks = round_up(queries) // tiling.rows if name == "normalise" else -(-keys // tiling.keys)
    kernel[batch * heads * blocks, splits](
        strided(q), strided(k), *buffers, queries, keys - queries, scale,
        heads, heads // k.shape[1], head_dim, **tiling.options,
    )  # fmt: skip


def log_normaliser(q: Tensor, k: Tensor, scale: float, mean_key: Tensor | None = None) -> Tensor:
    """The plain softmax's log normaliser in raw units, [batch, heads, padded queries], for aligned q and k."""
    batch, heads, rows = *q.shape[:2], round_up(q.shape[2])
    splits = splits_for(batch * heads * rows // PAD, k.shape[2] - q.shape[2]) if mean_key is None else 1
    lse = q.new_empty(splits * batch, heads, rows, dtype=torch.float32)
    _launch(
        passes.normalise, "normalise", q, k, scale, lse, None if mean_key is None else strided(mean_key), splits=splits
    )
    if splits == 1:
        return lse
    lse = lse.view(splits, batch, heads, rows)
    top = lse.amax(0)
    return top.add_(lse.sub_(top).nan_to_num_().mul_(scale).exp_().sum(0).log_(), alpha=1 / scale)  # +inf stays


def _boost(q: Tensor) -> float:
    return float(passes.BOOST.value) if q.dtype == torch.float16 else 1.0


def _for_backward(q: Tensor, k: Tensor, history: Tensor, grad: bool) -> tuple[Tensor, Tensor]:
    """Room for each row's mean key, and for the demand at the start of each tile."""
    if not grad:
        return q.new_empty(0), history.new_empty(0)
    tiles = round_up(q.shape[2]) // _tiling("recording", q).rows
    return token_major(q), history.new_empty(*q.shape[:2], tiles, round_up(k.shape[2]))


def _forward(q: Tensor, k: Tensor, v: Tensor, history: Tensor | None, scale: float, grad: bool) -> Results:
    q, k, v, history = aligned(q), aligned(k), aligned(v), own_history(history, q, k, per_head=True)
    mean_key, before = _for_backward(q, k, history, grad)
    lse = log_normaliser(q, k, scale, mean_key if grad else None)
    acc, mass = new_sums(q), torch.full_like(lse, EPS * _boost(q))
    _launch(
        passes.forward, "recording" if grad else "forward", q, k, scale, strided(v), lse, history,
        before if grad else None, strided(acc), mass,
    )  # fmt: skip
    return drain(acc, q, 1.0, mass=mass), history, lse, mass, before, mean_key


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, history: Tensor | None, scale: float, grad: bool) -> Results:
    history = own_history(history, q, k, per_head=True)
    lse, mass = (history.new_empty(*q.shape[:2], round_up(q.shape[2])) for _ in range(2))
    mean_key, before = _for_backward(q, k, history, grad)
    return token_major(q), history, lse, mass, before, mean_key


def _backward(
    q: Tensor, k: Tensor, v: Tensor, history: Tensor | None, scale: float, grad: bool,
    out: Tensor, lse: Tensor, mass: Tensor, before: Tensor, mean_key: Tensor, d_out: Tensor, d_history: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    q, k, v, d_out = aligned(q), aligned(k), aligned(v), aligned(d_out)
    (batch, heads, _, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    carry, dq, pull = own_history(d_history, q, k, per_head=True), new_sums(q), torch.zeros_like(lse)
    norm = _boost(q) / mass if q.dtype == torch.float16 else mass.reciprocal()
    dk = lse.new_empty(batch, keys, heads, head_dim).transpose(1, 2)  # by query head, and so is dv
    dv = token_major(dk, v.dtype if heads == kv_heads else dk.dtype)
    _launch(
        passes.backward, "backward", q, k, scale, strided(v), strided(d_out), lse, norm,
        row_dots(d_out, out), before, carry, strided(dq), strided(dk), strided(dv), pull,
    )  # fmt: skip
    dq, whole = drain(dq, q, scale, less=(pull, mean_key)), token_major(dv)
    _launch(passes.backward_pull, "pull", q, k, scale, lse, pull, strided(dk), strided(whole))
    if heads != kv_heads:
        whole, dv = (token_major(k).copy_(x.unflatten(1, (kv_heads, -1)).sum(2)) for x in (whole, dv))
    return [dq, whole, dv] if history is None else [dq, whole, dv, carry]


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, history: Tensor | None, *_: Any) -> list[Tensor]:
    return [*map(token_major, (q, k, v)), *([] if history is None else [history.new_empty(history.shape)])]


_operator = differentiable("dilution", _forward, _backward, (_fake_forward, _fake_backward), results=2)
