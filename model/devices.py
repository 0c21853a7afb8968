"""Choosing a device, minding its memory, and sending numbers to it."""

import contextlib
import gc
from pathlib import Path

import numpy as np
import psutil
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from heedful.model.errors import InputError

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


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


def host_memory() -> int:
    """Bytes that the host has in all, or that its container may use."""
    total: int = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # no container, or no limit
        total = min(total, int(CONTAINER_LIMIT.read_text()))
    return total


def release_memory() -> None:
    """Give back a GPU's memory that nothing uses. An engine's pool, or a graph's, is large and is held by a cycle."""
    gc.collect()
    torch.cuda.empty_cache()


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    """Numbers from the host as a tensor on `device`, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
