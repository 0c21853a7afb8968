"""Programmatic dependent launch: from Hopper on, a kernel can be set up while the one before it still runs.

A decode step is well over a hundred kernels of a few microseconds, and this hides part of each one's start.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def early_launch(x: Tensor) -> dict[str, bool]:
    """The launch options of a kernel that begins with `await_previous`."""
    early = x.is_cuda and torch.cuda.get_device_capability(x.device) >= (9, 0)
    return {"EARLY": early, "launch_pdl": early}


@triton.jit
def await_previous(EARLY: tl.constexpr) -> None:
    """Wait until the previous kernel's writes are visible, then let the next kernel be set up."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
