"""The fastest linear map that PyTorch has for the device."""

import torch
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """For float32 inference on x86, PyTorch calls MKL, which takes twice as long as oneDNN on AMD's processors."""
    trains = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if HAS_ONEDNN and x.is_cpu and x.dtype == weight.dtype == torch.float32 and not trains:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return out
    return torch.nn.functional.linear(x, weight)
