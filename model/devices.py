"""Choosing a device, and sending numbers to it."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from heedful.model.errors import InputError


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The device asked for, or CUDA if present. A request for CUDA never falls back to the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"unknown device {name!r}: use cpu, cuda or cuda:N") from None
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"unsupported device {name!r}: use cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {device} was asked for, but PyTorch finds {torch.cuda.device_count()} CUDA devices")
    return device


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    """Numbers from the host as a tensor on `device`, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
