"""The attention operators, for use in any PyTorch model."""

from heedful.kernels.dilution.op import dilution_attention
from heedful.kernels.selective.op import selective_attention

__all__ = ["dilution_attention", "selective_attention"]
