"""Linear maps of a few rows on a CPU, where the time goes to reading the weights."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from heedful.kernels.linear import HAS_ONEDNN, linear, onednn

HAS_FBGEMM = torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(
    torch.ops.quantized, "linear_prepack_fp16"
)

MOST_ROWS = 512  # beyond which packing saves nothing

Map = Callable[[Tensor], Tensor]


def pack(weight: Tensor, bias: Tensor | None) -> Map:
    """The map, on a copy of the weights in the order in which they will be read.

    Most published weights were saved in 16 bits. Those are kept so, and widened as they are read: half the
    traffic, while the inputs, the products and the sums all stay float32.
    """
    if HAS_FBGEMM and weight.dtype == torch.float32 and fits_half(weight):
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        apply = torch.ops.quantized.linear_dynamic_fp16.op  # without a wrapper that takes as long as a small product
        return lambda x: apply(x, packed)
    has_kernel = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and _has_bfloat16())
    if HAS_ONEDNN and has_kernel:
        return functools.partial(onednn, weight=torch.ops.mkldnn._reorder_linear_weight(weight, 8), bias=bias)
    return functools.partial(linear, weight=weight, bias=bias)


def fits_half(weight: Tensor) -> bool:
    """Whether float16 changes the matrix by less than one rounding to float32 would."""
    return all(bool((rows - rows.half()).norm() <= 2**-24 * rows.norm()) for rows in weight.split(4096))


def _has_bfloat16() -> bool:
    return HAS_ONEDNN and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
