"""The rest of a decode step in Triton. These operations are tiny, so what counts is how few kernels they take."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.decode.attention import PAGE, Batch, shape_of
from heedful.kernels.decode.early import await_previous, early_launch
from heedful.kernels.decode.storage import Storage
from heedful.kernels.tiles import kernel, matmul

WARPS = tl.constexpr(4)


@kernel
def _project(
    X: tl.tensor, W: tl.tensor, Gain: tl.tensor, Residual: tl.tensor, Out: tl.tensor, batch: int, eps: float,
    K: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Each warp takes a part of the inputs, as one entry of a batched matmul, so that none repeats another's work.

    RMSNorm's factor is one number a row, so it is applied afterwards. The squares are the diagonal of x·xᵀ.
    """
    await_previous(EARLY)
    b, n = tl.program_id(0) * 16 + tl.arange(0, 16), tl.program_id(1) * BN + tl.arange(0, BN)
    acc, value = tl.zeros([WARPS, 16, BN], tl.float32), tl.zeros([WARPS, 16, BN], tl.float32)
    gram = tl.zeros([WARPS, 16, 16], tl.float32)
    for first in tl.range(0, K, WARPS * BK, num_stages=4):
        k = tl.arange(0, WARPS)[:, None] * BK + tl.arange(0, BK)[None, :] + first
        x = tl.load(X + b[None, :, None] * K + k[:, None, :], (b < batch)[None, :, None] & (k < K)[:, None, :], 0.0)
        if Gain is not None:
            gram = matmul(x, tl.permute(x, 0, 2, 1), gram)
            x *= tl.load(Gain + k[:, None, :], (k < K)[:, None, :], 0.0)
        Rows = W + n.to(tl.int64)[None, None, :] * K + k[:, :, None]
        inside = (n < N)[None, None, :] & (k < K)[:, :, None]
        acc = matmul(x, tl.load(Rows, inside, 0.0), acc)
        if GATED:
            value = matmul(x, tl.load(Rows + N * K, inside, 0.0), value)
    factor = 1.0
    if Gain is not None:
        squares = tl.sum(tl.where(b[:, None] == b[None, :], tl.sum(gram, 0), 0.0), 1)
        factor = tl.rsqrt(squares / K + eps)[:, None]
    out = tl.sum(acc, 0) * factor
    if GATED:
        out = out / (1 + tl.exp(-out)) * tl.sum(value, 0) * factor
    at, wanted = b[:, None] * N + n[None, :], (b < batch)[:, None] & (n < N)[None, :]
    if Residual is not None:
        out += tl.load(Residual + at, wanted, 0.0).to(tl.float32)
    tl.store(Out + at, out, wanted)


def project(
    x: Tensor,
    weight: Tensor,
    gain: Tensor | None,
    eps: float,
    gated: bool,
    residual: Tensor | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """RMSNorm, a linear map of x [batch, inputs], SwiGLU's gate and the residual, each but the map if asked for."""
    (batch, inputs), outputs = x.shape, len(weight) // (1 + gated)
    out, columns = x.new_empty(batch, outputs, dtype=dtype), 32 if outputs >= 8192 and not gated else 16
    _project[-(-batch // 16), -(-outputs // columns)](
        x, weight, gain, residual, out, batch, eps, inputs, outputs, gated, columns, 64 if x.itemsize == 2 else 16,
        num_warps=WARPS.value, **early_launch(x),
    )  # fmt: skip
    return out


@triton.jit
def _finish_head(
    x: tl.tensor, partner: tl.tensor, gain: tl.tensor, Rotation: tl.tuple, at: tl.tensor, inside: tl.tensor,
    eps: float, D: tl.constexpr, NORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """QK-norm and RoPE. `partner` holds the channel that each of x's rotates with."""
    factor = gain * tl.rsqrt(tl.sum(x * x, 0) / D + eps) if NORM else 1.0
    if Rotation is not None:
        x = x * tl.load(Rotation[0] + at, inside, 0.0) + partner * tl.load(Rotation[1] + at, inside, 0.0)
    return x * factor


@kernel
def _append(
    QKV: tl.tensor, Shift: tl.tensor, Gain: tl.tensor, Rotation: tl.tuple, LastKeys: tl.tensor, Q: tl.tensor,
    Cache: tl.tuple, Where: tl.tuple, layer: int, width: int, eps: float,
    H: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
    BD: tl.constexpr, BG: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A program finishes one query head, or one key head, which it stores in a fresh slot with its value."""
    await_previous(EARLY)
    Keys, Values, History, _, Stamps = Cache
    Table, Rows, Positions, Sizes, _ = Where
    head, b, d = tl.program_id(0), tl.program_id(1), tl.arange(0, BD)
    Head, inside, across = QKV + (b * (H + 2 * KV_HEADS) + head) * D, d < D, (d + D // 2) % D
    raw = tl.load(Head + d, inside, 0.0)
    x, partner = raw.to(tl.float32), tl.load(Head + across).to(tl.float32)
    if head < H:
        gain = 1.0 if Gain is None else tl.load(Gain + head).to(tl.float32)
        q = _finish_head(x, partner, gain, Rotation, b * D + d, inside, eps, D, Gain is not None)
        tl.store(Q + (b * H + head) * D + d, q, inside)
    else:
        kv, row = head - H, layer * ROWS + tl.load(Rows + b)
        last = tl.load(Sizes + layer * tl.num_programs(1) + b) - 1
        page, slot = tl.load(Table + row * width + last // PAGE).to(tl.int64), last % PAGE
        if Shift is not None:
            Before, shift = LastKeys + (row * KV_HEADS + kv) * D, tl.load(Shift + kv).to(tl.float32)
            x += shift * (tl.load(Before + d, inside, 0.0).to(tl.float32) - x)
            partner += shift * (tl.load(Before + across).to(tl.float32) - partner)
            tl.debug_barrier()
            tl.store(Before + d, raw, inside)
        k, block = (
            _finish_head(x, partner, 1.0, Rotation, b * D + d, inside, eps, D, Gain is not None),
            page * KV_HEADS + kv,
        )
        tl.store(Keys + (block * D + d) * PAGE + slot, k, inside)
        tl.store(Values + (block * PAGE + slot) * D + d, tl.load(Head + KV_HEADS * D + d, inside), inside)
        for channel in range(kv, CHANNELS, KV_HEADS):
            tl.store(History + (page * CHANNELS + channel) * PAGE + slot, 0.0)
        tl.store(Stamps + page * PAGE + slot, tl.load(Positions + b), kv == 0)


def append(
    qkv: Tensor,
    shift: Tensor | None,
    gain: Tensor | None,
    rotation: tuple[Tensor, Tensor] | None,
    eps: float,
    last_keys: Tensor,
    storage: Storage,
    batch: Batch,
    layer: int,
) -> Tensor:
    """Key shift, QK-norm and RoPE on qkv [batch, features]. Stores k and v, and returns q [batch, heads, head_dim]."""
    shape = shape_of(storage, batch)
    q = qkv.new_empty(len(qkv), shape["H"], shape["D"])
    _append[shape["H"] + shape["KV_HEADS"], len(qkv)](
        qkv, shift, gain, rotation, last_keys, q, tuple(storage), tuple(batch), layer, batch.table.shape[2], eps,
        **shape, num_warps=1, **early_launch(qkv),
    )  # fmt: skip
    return q
