"""The fastest linear map that PyTorch has for the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

CAPABILITY = torch.backends.cpu.get_cpu_capability()
HAS_ONEDNN = torch.backends.mkldnn.is_available() and CAPABILITY in ("AVX2", "AVX512")
MOST_AVX2_ROWS = 256  # for oneDNN. Without AVX-512, MKL is quicker on more


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return onednn(x, weight, bias) if _prefers_onednn(x, weight) else torch.nn.functional.linear(x, weight, bias)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """SwiGLU, whose gate is the first half of the outputs. oneDNN applies it while each tile is still in registers."""
    if not _prefers_onednn(x, weight):
        return swiglu(torch.nn.functional.linear(x, weight, bias))
    (gate, value), biases, rows = weight.chunk(2), (None, None) if bias is None else bias.chunk(2), _padded(x)
    opened = torch.ops.mkldnn._linear_pointwise(rows, gate, biases[0], "swish", [], "")
    return _unpadded(torch.ops.mkldnn._linear_pointwise.binary(rows, opened, value, biases[1], "mul"), x)


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return silu(gate) * value


def suits_onednn(*operands: Tensor) -> bool:
    """For float32 inference on x86, PyTorch calls MKL, which can take twice as long as oneDNN on AMD's processors."""
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and any(x.requires_grad for x in operands)):
        return False
    return HAS_ONEDNN and all(x.is_cpu and x.dtype == torch.float32 and x.numel() for x in operands)


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _unpadded(torch.ops.mkldnn._linear_pointwise(_padded(x), weight, bias, "none", [], ""), x)


def coarse(size: int) -> int:
    """`size` rounded up to one of four numbers an octave, since oneDNN compiles and keeps a kernel for each shape."""
    return size + -size % (1 << max(size.bit_length() - 3, 0))


def _prefers_onednn(x: Tensor, weight: Tensor) -> bool:
    return suits_onednn(x, weight) and (CAPABILITY == "AVX512" or x.numel() <= MOST_AVX2_ROWS * x.shape[-1])


def _padded(x: Tensor) -> Tensor:
    rows = x.numel() // x.shape[-1]
    return pad(x.flatten(0, -2), (0, 0, 0, extra)) if (extra := coarse(rows) - rows) else x


def _unpadded(out: Tensor, x: Tensor) -> Tensor:
    if out.shape[:-1] == x.shape[:-1]:
        return out
    return out[: x.numel() // x.shape[-1]].view(*x.shape[:-1], -1)
