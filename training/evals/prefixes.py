"""Reading many prompts so that what they begin with in common is read once."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import TypeVar

from torch import Tensor

from heedful.model.cache import Cache
from heedful.training.evals.reader import Reader

K = TypeVar("K")


def read_all(reader: Reader, prompts: Mapping[K, Tensor], cache: Cache) -> Iterator[tuple[K, Tensor, Cache]]:
    """For each batch of prompts [rows, length]: its key, its last features [rows, width] and the cache after it.

    The prompts form a tree, which is walked depth first. A cache is good until the next one is asked for, and only
    its branches may be continued.
    """
    while prompts:
        first, *others = prompts.values()
        fork = first.shape[1]
        for other in others:
            fork = _parting(first[:, :fork], other, cache.length)
        last = deque(reader.read(first[:, cache.length : fork], cache), maxlen=1)
        limbs: dict[tuple[int, ...], dict[K, Tensor]] = defaultdict(dict)
        for key, prompt in prompts.items():
            if prompt.shape[1] == fork:
                yield key, last[0][:, -1], cache
            else:
                limbs[tuple(prompt[:, fork].tolist())][key] = prompt
        *lesser, prompts = sorted(limbs.values(), key=len) or [{}]
        for limb in lesser:  # the largest takes over the cache itself, so few caches are alive at once
            yield from read_all(reader, limb, cache.branch())


def _parting(a: Tensor, b: Tensor, start: int) -> int:
    """The first position from `start` on at which any row differs, or at which either batch ends."""
    stop = min(a.shape[1], b.shape[1])
    differs = (a.numpy()[:, start:stop] != b.numpy()[:, start:stop]).any(0)
    return start + int(differs.argmax()) if differs.any() else stop
