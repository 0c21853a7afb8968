"""What several benchmarks' reports have in common."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch


def longest_gap(times: Iterable[float]) -> float:
    """In milliseconds, between moments in seconds."""
    return 1000 * max(later - earlier for earlier, later in pairwise(times))


def hardware(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def setting(info: dict[str, Any]) -> str:
    """From a server's /info."""
    return f"{info['device']}, {info['dtype']}, {info['kernels']} kernels"


def language_models(info: dict[str, Any]) -> list[str]:
    return [model["name"] for model in info["models"] if model["kind"] == "language model"]
