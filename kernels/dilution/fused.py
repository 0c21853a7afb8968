"""Dilution attention in Triton: the launches and the autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from heedful.kernels.dilution import passes
from heedful.kernels.dilution.reference import EPS
from heedful.kernels.tiles import Tiling, aligned, round_up, row_dots, strided, tiling_for, token_major, widened

# By the bytes in a row of q. The forward and backward passes must agree on their rows.
TILINGS = {
    "normalise": {128: Tiling(64, 64, 4, 3), 256: Tiling(64, 64, 4, 2), 512: Tiling(32, 32, 4, 1)},
    "forward": {128: Tiling(64, 128, 4, 3), 256: Tiling(32, 64, 4, 2), 512: Tiling(16, 32, 4, 1)},
    "backward": {128: Tiling(64, 64, 4, 2), 256: Tiling(32, 64, 4, 2), 512: Tiling(16, 32, 4, 1)},
    "pull": {128: Tiling(64, 128, 8, 3), 256: Tiling(64, 64, 4, 2), 512: Tiling(32, 32, 4, 1)},
}


def _launch(kernel: Any, name: str, q: Tensor, k: Tensor, scale: float, *buffers: Any) -> None:
    """Every kernel takes q, k, its buffers and the same sizes. All but the first run over blocks of keys."""
    (batch, heads, queries, head_dim), keys = q.shape, k.shape[2]
    tiling = tiling_for(TILINGS[name], q)
    blocks = round_up(queries) // tiling.rows if name == "normalise" else -(-keys // tiling.keys)
    kernel[batch * heads, blocks](
        strided(q), strided(k), *buffers, queries, keys - queries, scale,
        heads, heads // k.shape[1], head_dim, **tiling.options,
    )  # fmt: skip


def log_normaliser(q: Tensor, k: Tensor, scale: float, mean_key: Tensor | None = None) -> Tensor:
    """The plain softmax's log normaliser in raw units, [batch, heads, padded queries], for aligned q and k."""
    lse = q.new_empty(*q.shape[:2], round_up(q.shape[2]), dtype=torch.float32)
    _launch(passes.normalise, "normalise", q, k, scale, lse, None if mean_key is None else strided(mean_key))
    return lse


class _Dilution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, history: Tensor, scale: float, grad: bool
    ) -> tuple[Tensor, Tensor]:
        q, k, v, history = aligned(q), aligned(k), aligned(v), history.clone(memory_format=torch.contiguous_format)
        queries, mean_key, before = q.shape[2], None, None
        if grad:
            tiles = round_up(queries) // tiling_for(TILINGS["forward"], q).rows
            mean_key, before = token_major(q), history.new_empty(*q.shape[:2], tiles, round_up(k.shape[2]))
        lse = log_normaliser(q, k, scale, mean_key)
        boost = passes.BOOST.value if q.dtype == torch.float16 else 1.0
        acc, mass = torch.zeros(q.shape, dtype=torch.float32, device=q.device), torch.full_like(lse, EPS * boost)
        _launch(passes.forward, "forward", q, k, scale, strided(v), lse, history, before, strided(acc), mass)
        out = torch.div(acc, mass[:, :, :queries, None], out=token_major(q))
        ctx.save_for_backward(q, k, v, out, lse, mass, before, mean_key)
        ctx.scale, ctx.boost = scale, boost
        return out, history

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_history: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, mass, before, mean_key = ctx.saved_tensors
        (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
        d_out, d_history = aligned(d_out), d_history.clone(memory_format=torch.contiguous_format)
        dq, pull = lse.new_zeros(q.shape), torch.zeros_like(lse)
        dk = lse.new_empty(batch, heads, keys, head_dim)  # by query head, and so is dv
        dv = torch.empty_like(dk, dtype=v.dtype if heads == kv_heads else dk.dtype)
        _launch(
            passes.backward, "backward", q, k, ctx.scale, strided(v), strided(d_out), lse, ctx.boost / mass,
            row_dots(d_out, out), before, d_history, strided(dq), strided(dk), strided(dv), pull,
        )  # fmt: skip
        _launch(passes.backward_pull, "pull", q, k, ctx.scale, lse, pull, strided(dk))
        dq = torch.mul(dq.addcmul_(pull[:, :, :queries, None], mean_key, value=-1), ctx.scale, out=token_major(q))
        if heads != kv_heads:
            dk, dv = (x.unflatten(1, (kv_heads, -1)).sum(2) for x in (dk, dv))
        return dq, dk.to(k.dtype), dv.to(v.dtype), d_history, None, None


def attend(q: Tensor, k: Tensor, v: Tensor, history: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the history of every key after the last query."""
    grad = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, history))
    with torch.cuda.device_of(q):
        out, history = _Dilution.apply(widened(q), widened(k), widened(v), history, scale, grad)
    return out[..., : q.shape[3]], history
