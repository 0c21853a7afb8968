"""A decode step's linear maps in Triton, with the norm before and the activation and residual after in one kernel.

These operations are tiny, so what counts is how few kernels they take.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.decode.early import await_previous, early_launch
from heedful.kernels.tiles import kernel, matmul

WARPS = tl.constexpr(4)


class Norm(NamedTuple):
    kind: str | None  # "rms" or "layer"
    gain: Tensor | None
    bias: Tensor | None
    eps: float


@triton.jit
def _moments(Rows: tl.tensor, wanted: tl.tensor, eps: float, K: tl.constexpr) -> tl.tuple:
    """Each of 16 rows' mean, and the inverse of its standard deviation."""
    total, squares = tl.zeros([16, 256], tl.float32), tl.zeros([16, 256], tl.float32)
    for first in range(0, K, 256):
        k = tl.arange(0, 256)[None, :] + first
        x = tl.load(Rows[:, None] + k, wanted[:, None] & (k < K), 0.0).to(tl.float32)
        total, squares = total + x, squares + x * x
    mean = tl.sum(total, 1) / K
    return mean, tl.rsqrt(tl.maximum(tl.sum(squares, 1) / K - mean * mean, 0.0) + eps)


@triton.jit
def _finish(acc: tl.tensor, factor: tl.tensor, Bias: tl.tensor, n: tl.tensor, inside: tl.tensor) -> tl.tensor:
    out = tl.sum(acc, 0) * factor
    if Bias is not None:
        out += tl.load(Bias + n, inside, 0.0).to(tl.float32)[None, :]
    return out


@kernel
def _project(
    X: tl.tensor, W: tl.tensor, Bias: tl.tensor, Gain: tl.tensor, NormBias: tl.tensor, Residual: tl.tensor,
    Out: tl.tensor, batch: int, eps: float, K: tl.constexpr, N: tl.constexpr, NORM: tl.constexpr,
    ACTIVATION: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Each warp takes a part of the inputs, as one entry of a batched matmul, so that none repeats another's work.

    RMSNorm's factor is one number a row, so it is applied afterwards. The squares are the diagonal of x·xᵀ.
    LayerNorm needs its mean first, and so reads x twice.
    """
    await_previous(EARLY)
    b, n = tl.program_id(0) * 16 + tl.arange(0, 16), tl.program_id(1) * BN + tl.arange(0, BN)
    acc, value = tl.zeros([WARPS, 16, BN], tl.float32), tl.zeros([WARPS, 16, BN], tl.float32)
    gram = tl.zeros([WARPS, 16, 16], tl.float32)
    if NORM == "layer":
        mean, scale = _moments(X + b * K, b < batch, eps, K)
    for first in tl.range(0, K, WARPS * BK, num_stages=4):
        k = tl.arange(0, WARPS)[:, None] * BK + tl.arange(0, BK)[None, :] + first
        x = tl.load(X + b[None, :, None] * K + k[:, None, :], (b < batch)[None, :, None] & (k < K)[:, None, :], 0.0)
        if NORM == "rms":
            gram = matmul(x, tl.permute(x, 0, 2, 1), gram)
        if NORM == "layer":
            x = (x.to(tl.float32) - mean[None, :, None]) * scale[None, :, None]
        if Gain is not None:
            x *= tl.load(Gain + k[:, None, :], (k < K)[:, None, :], 0.0)
        if NormBias is not None:
            x += tl.load(NormBias + k[:, None, :], (k < K)[:, None, :], 0.0)
        Rows = W + n.to(tl.int64)[None, None, :] * K + k[:, :, None]
        inside = (n < N)[None, None, :] & (k < K)[:, :, None]
        acc = matmul(x, tl.load(Rows, inside, 0.0), acc)
        if ACTIVATION == "swiglu":
            value = matmul(x, tl.load(Rows + N * K, inside, 0.0), value)
    factor = 1.0
    if NORM == "rms":
        squares = tl.sum(tl.where(b[:, None] == b[None, :], tl.sum(gram, 0), 0.0), 1)
        factor = tl.rsqrt(squares / K + eps)[:, None]
    out = _finish(acc, factor, Bias, n, n < N)
    if ACTIVATION == "swiglu":
        out = out / (1 + tl.exp(-out)) * _finish(value, factor, Bias, n + N, n < N)
    if ACTIVATION == "gelu":
        out *= 0.5 + 0.5 * tl.erf(out * 0.5**0.5)
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is the sigmoid of 2z, and the first number is 2·√(2/π)
        out /= 1 + tl.exp(-1.5957691216057308 * (out + 0.044715 * out * out * out))
    at, wanted = b[:, None] * N + n[None, :], (b < batch)[:, None] & (n < N)[None, :]
    if Residual is not None:
        out += tl.load(Residual + at, wanted, 0.0).to(tl.float32)
    tl.store(Out + at, out, wanted)


def project(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    activation: str | None,
    residual: Tensor | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """residual + activation(norm(x) · weightᵀ + bias) for x [batch, inputs], each part but the map if it is given."""
    gated, norm = activation == "swiglu", norm or Norm(None, None, None, 0.0)
    (batch, inputs), outputs = x.shape, len(weight) // (1 + gated)
    out, columns = x.new_empty(batch, outputs, dtype=dtype), 32 if outputs >= 8192 and not gated else 16
    _project[-(-batch // 16), -(-outputs // columns)](
        x, weight, bias, norm.gain, norm.bias, residual, out, batch, norm.eps, inputs, outputs, norm.kind, activation,
        columns, 64 if x.itemsize == 2 else 16, num_warps=WARPS.value, **early_launch(x),
    )  # fmt: skip
    return out
