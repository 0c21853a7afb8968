"""The fastest matmuls that PyTorch has for the device.

For float32 on x86 it calls MKL, which takes twice as long as oneDNN on AMD's processors. So inference asks for oneDNN.
"""

import math

import torch
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
LARGE = 2**22  # multiplications; oneDNN compiles a kernel for each new shape, which a smaller product doesn't repay


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if _suits_onednn(x, weight):
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return out
    return torch.nn.functional.linear(x, weight)


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, for tensors of the same rank."""
    if math.prod(b.shape[:-2]) == 1 and a.numel() * b.shape[-1] >= LARGE and _suits_onednn(a, b):
        matrix = b.flatten(0, -2)
        return linear(a, (matrix if matrix.mT.is_contiguous() else matrix.contiguous()).mT)
    return a @ b


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    trains = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    return HAS_ONEDNN and a.is_cpu and a.dtype == b.dtype == torch.float32 and not trains
