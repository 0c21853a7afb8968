"""The fastest linear map that PyTorch has for the device."""

import torch
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For float32 inference on x86, PyTorch calls MKL, which takes twice as long as oneDNN on AMD's processors."""
    trains = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if (
        trains
        or torch.compiler.is_compiling()
        or not (HAS_ONEDNN and x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel())
    ):
        return torch.nn.functional.linear(x, weight, bias)
    # oneDNN compiles and keeps a kernel for each shape, so the rows are padded to one of four counts an octave.
    rows = x.numel() // x.shape[-1]
    extra = -rows % (1 << max(rows.bit_length() - 3, 0))
    padded = torch.nn.functional.pad(x.flatten(0, -2), (0, 0, 0, extra)) if extra else x
    out: Tensor = torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")
    return out[:rows].view(*x.shape[:-1], -1) if extra else out
