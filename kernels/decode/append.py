"""A decode step's way from the projection to the cache, in Triton."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.decode.attention import PAGE, Batch, shape_of
from heedful.kernels.decode.early import await_previous, early_launch
from heedful.kernels.decode.storage import Storage
from heedful.kernels.tiles import kernel


class HeadWeights(NamedTuple):
    """Each is None in a model without it. Any gain brings QK-norm."""

    shift: Tensor | None  # [kv_heads]
    gain: Tensor | None  # [heads]: of the queries
    q_gain: Tensor | None  # [head_dim]
    k_gain: Tensor | None  # [head_dim]


@triton.jit
def _finish_head(
    x: tl.tensor, partner: tl.tensor, Gains: tl.tensor, Rotation: tl.tuple, b: tl.tensor, eps: float,
    D: tl.constexpr, BD: tl.constexpr, NORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """QK-norm and RoPE. `partner` holds the channel that each of x's rotates with."""
    d = tl.arange(0, BD)
    factor = tl.rsqrt(tl.sum(x * x, 0) / D + eps) if NORM else 1.0
    if Gains is not None:
        x *= tl.load(Gains + d, d < D, 0.0).to(tl.float32)
        partner *= tl.load(Gains + (d + D // 2) % D).to(tl.float32)
    if Rotation is not None:
        x = x * tl.load(Rotation[0] + b * D + d, d < D, 0.0) + partner * tl.load(Rotation[1] + b * D + d, d < D, 0.0)
    return x * factor


@kernel
def _append(
    QKV: tl.tensor, Shift: tl.tensor, Gain: tl.tensor, QGain: tl.tensor, KGain: tl.tensor, Rotation: tl.tuple,
    LastKeys: tl.tensor, Q: tl.tensor, Cache: tl.tuple, Where: tl.tuple, layer: int, width: int, eps: float,
    H: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
    BD: tl.constexpr, BG: tl.constexpr, NORM: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A program finishes one query head, or one key head, which it stores in a fresh slot with its value."""
    await_previous(EARLY)
    Keys, Values, History, _, Stamps, _ = Cache
    Table, Rows, Positions, Sizes, _ = Where
    head, b, d = tl.program_id(0), tl.program_id(1), tl.arange(0, BD)
    Head, inside, across = QKV + (b * (H + 2 * KV_HEADS) + head) * D, d < D, (d + D // 2) % D
    raw = tl.load(Head + d, inside, 0.0)
    x, partner = raw.to(tl.float32), tl.load(Head + across).to(tl.float32)
    if head < H:
        gain = 1.0 if Gain is None else tl.load(Gain + head).to(tl.float32)
        q = gain * _finish_head(x, partner, QGain, Rotation, b, eps, D, BD, NORM)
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
        k, block = _finish_head(x, partner, KGain, Rotation, b, eps, D, BD, NORM), page * KV_HEADS + kv
        tl.store(Keys + (block * D + d) * PAGE + slot, k, inside)
        tl.store(Values + (block * PAGE + slot) * D + d, tl.load(Head + KV_HEADS * D + d, inside), inside)
        for channel in range(kv, CHANNELS, KV_HEADS):
            tl.store(History + (page * CHANNELS + channel) * PAGE + slot, 0.0)
        tl.store(Stamps + page * PAGE + slot, tl.load(Positions + b), kv == 0)


def append(
    qkv: Tensor,
    weights: HeadWeights,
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
        qkv, *weights, rotation, last_keys, q, tuple(storage), tuple(batch), layer, batch.table.shape[2], eps,
        **shape, NORM=weights.gain is not None or weights.q_gain is not None, num_warps=1, **early_launch(qkv),
    )  # fmt: skip
    return q
