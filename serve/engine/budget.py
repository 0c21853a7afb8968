"""How much memory each model's pool of pages gets."""

import math
from collections.abc import Sequence

import torch

from heedful.kernels.decode.storage import PAGE
from heedful.model.devices import host_memory
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.model.paged.pool import page_bytes
from heedful.serve.engine.limits import MAX_CONTEXT

GIB = 2**30
CPU_GIB = 4  # for a model, of which only what is used takes memory


def cache_budgets(
    models: Sequence[LanguageModel], cache_gib: float | None, max_context: int = MAX_CONTEXT
) -> list[float]:
    """GiB for each of the models on one device. They share `cache_gib`, as `_split` says.

    By default they get half of a GPU's free memory, which leaves the rest to prefill and maps. On a CPU each gets
    4 GiB, or one full context if that is more, but together at most half of the memory.
    """
    if cache_gib is not None and not 0 < cache_gib * GIB < math.inf:
        raise InputError(f"cache_gib must be a number above 0; got {cache_gib}")
    if not models:
        return []
    device, contexts = models[0].device, [_context_gib(model, max_context) for model in models]
    memory, wants = _memory(device) / GIB, contexts
    if cache_gib is None and device.type == "cpu":
        wants = [max(CPU_GIB, context) for context in contexts]
        cache_gib = min(sum(wants), memory / 2)
    elif cache_gib is None:
        cache_gib = memory / 2
    elif cache_gib > memory:
        raise InputError(f"cache_gib is {cache_gib:g}, but {device} has only {memory:.1f} GiB for it")
    return _split(cache_gib, wants)


def context_limit(model: LanguageModel, max_context: int) -> int:
    return min(max_context, model.max_context or max_context)


def _split(total: float, wants: Sequence[float]) -> list[float]:
    """Equal shares, but none gets more than it wants until all have that. What is left then is split equally too."""
    shares = [0.0] * len(wants)
    for served, index in enumerate(sorted(range(len(wants)), key=wants.__getitem__)):
        shares[index] = min(wants[index], total / (len(wants) - served))
        total -= shares[index]
    return [share + total / len(wants) for share in shares]


def _context_gib(model: LanguageModel, max_context: int) -> float:
    return (model.config.layers * (context_limit(model, max_context) // PAGE + 1) + 1) * page_bytes(model) / GIB


def _memory(device: torch.device) -> int:
    """Bytes: what is free on a GPU, or all that the host or its container has."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return host_memory()
