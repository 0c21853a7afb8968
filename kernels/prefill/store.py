"""A chunk's way from the projection to the cache. A program takes one head over the tokens that fall on one page."""

import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.decode.append import HeadWeights
from heedful.kernels.decode.attention import PAGE
from heedful.kernels.decode.storage import Storage
from heedful.kernels.prefill.chunk import Chunk, locate, shape_of
from heedful.kernels.tiles import kernel

# The first channel of a padding query and of its key. Padding must leave no trace in the history: a query of zeros
# casts no votes, and one whose own key has by far the highest logit makes no demand on any other.
PADDING = {"softmax": (0.0, 0.0), "selective": (0.0, 0.0), "dilution": (2.0**-4, 2.0**15)}


@triton.jit
def _shifted(
    Head: tl.tensor, Before: tl.tensor, Shift: tl.tensor, kv: tl.tensor, t: tl.tensor, d: tl.tensor, mask: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Channels d of tokens t, each blended with the token before it if there is a `Shift`."""
    x = tl.load(Head + t * STRIDE + d, mask, 0.0).to(tl.float32)
    if Shift is not None:
        previous = tl.load(Head + (t - 1) * STRIDE + d, mask & (t > 0), 0.0).to(tl.float32)
        previous = tl.where(t == 0, tl.load(Before + d).to(tl.float32), previous)
        x += tl.load(Shift + kv).to(tl.float32) * (previous - x)
    return x


@triton.jit
def _finished(
    Head: tl.tensor, Before: tl.tensor, Shift: tl.tensor, Gains: tl.tensor, Rotation: tl.tuple, kv: tl.tensor,
    t: tl.tensor, mask: tl.tensor, eps: float, STRIDE: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
    NORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Key shift, QK-norm and RoPE."""
    d = tl.arange(0, BD)[None, :] % D
    x = _shifted(Head, Before, Shift, kv, t, d, mask, STRIDE)
    factor = tl.rsqrt(tl.sum(x * x, 1)[:, None] / D + eps) if NORM else 1.0
    if Gains is not None:
        x *= tl.load(Gains + d).to(tl.float32)
    if Rotation is not None:
        partner = _shifted(Head, Before, Shift, kv, t, (d + D // 2) % D, mask, STRIDE)
        if Gains is not None:
            partner *= tl.load(Gains + (d + D // 2) % D).to(tl.float32)
        x = x * tl.load(Rotation[0] + t * D + d, mask, 0.0) + partner * tl.load(Rotation[1] + t * D + d, mask, 0.0)
    return x * factor


@kernel
def _store(
    QKV: tl.tensor, Shift: tl.tensor, Gain: tl.tensor, QGain: tl.tensor, KGain: tl.tensor, Rotation: tl.tuple,
    LastKeys: tl.tensor, Q: tl.tensor, K: tl.tensor, V: tl.tensor, Cache: tl.tuple, Where: tl.tuple, layer: int,
    queries: int, eps: float, pad_q: float, pad_k: float, width: int,
    H: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, ROWS: tl.constexpr, NORM: tl.constexpr,
) -> None:  # fmt: skip
    Keys, Values, _, _, Stamps, _ = Cache
    Pages, before, start, count = locate(Where, layer, width, ROWS)
    head, place = tl.program_id(0), before // PAGE + tl.program_id(1)
    slot, d = tl.arange(0, PAGE)[:, None], tl.arange(0, BD)[None, :]
    t = (place * PAGE - before + slot).to(tl.int64)
    real, padded = (t >= 0) & (t < count) & (d < D), (t >= 0) & (t < queries) & (d < D)
    STRIDE: tl.constexpr = (H + 2 * KV_HEADS) * D
    Head = QKV + head * D
    if head < H:
        q = _finished(Head, None, None, QGain, Rotation, head, t, real, eps, STRIDE, D, BD, NORM)
        if Gain is not None:
            q *= tl.load(Gain + head).to(tl.float32)
        tl.store(Q + (t * H + head) * D + d, tl.where((t >= count) & (d == 0), pad_q, q), padded)
    else:
        kv, page = head - H, tl.load(Pages + place, place * PAGE < before + count, 0).to(tl.int64)
        Before, block = LastKeys + ((layer * ROWS + tl.load(Where[2])) * KV_HEADS + kv) * D, page * KV_HEADS + kv
        k = _finished(Head, Before, Shift, KGain, Rotation, kv, t, real, eps, STRIDE, D, BD, NORM)
        v = tl.load(Head + KV_HEADS * D + t * STRIDE + d, real, 0.0)
        tl.store(Keys + (block * D + d) * PAGE + slot, k.to(v.dtype), real)
        tl.store(Values + (block * PAGE + slot) * D + d, v, real)
        if kv == 0:
            tl.store(Stamps + page * PAGE + slot, start + t, (t >= 0) & (t < count))
        if K is not None:
            at = ((before + t) * KV_HEADS + kv) * D + d
            tl.store(K + at, tl.where((t >= count) & (d == 0), pad_k, k), padded)
            tl.store(V + at, v, padded)
        if Shift is not None:  # noqa: SIM102 (the first test is made by the compiler)
            if tl.program_id(1) == 0:  # only this program has read the old last key, so it writes the new one
                tl.debug_barrier()
                tl.store(Before + d, tl.load(Head + (count - 1).to(tl.int64) * STRIDE + d, d < D), d < D)


def store(
    operator: str,
    qkv: Tensor,
    weights: HeadWeights,
    rotation: tuple[Tensor, Tensor] | None,
    eps: float,
    last_keys: Tensor,
    dense: tuple[Tensor, Tensor] | tuple[None, None],
    storage: Storage,
    chunk: Chunk,
    layer: int,
) -> Tensor:
    """Store the k and v of qkv [tokens, features], and return q [tokens, heads, head_dim].

    They are also written to `dense`, a k and a v [slots, kv_heads, head_dim], after the slots that were cached.
    """
    shape, tokens = shape_of(storage, chunk), len(qkv)
    q = qkv.new_empty(tokens, shape["H"], shape["D"])
    _store[shape["H"] + shape["KV_HEADS"], triton.cdiv(tokens, PAGE.value) + 1](
        qkv, *weights, rotation, last_keys, q, *dense, tuple(storage), tuple(chunk), layer, tokens, eps,
        *PADDING[operator], **shape, NORM=weights.gain is not None or weights.q_gain is not None, num_warps=8,
    )  # fmt: skip
    return q
