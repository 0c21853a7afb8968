"""Keeps what was replayed, within a budget, so that a zoom or another view needs no second replay."""

import hashlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from heedful.kernels.maps.trace import Work

BUDGETS = {"cpu": 2**30, "cuda": 2**32}  # bytes
OVERHEAD = 4096  # bytes charged for any entry, so that tiny ones can't pile up


class Weighed(Protocol):
    @property
    def nbytes(self) -> int: ...


W = TypeVar("W", bound=Weighed)


def digest(*parts: object) -> bytes:
    """A short key for texts of any length."""
    return hashlib.sha256(ascii(parts).encode()).digest()


@dataclass
class _Pending:
    work: Work[Any]
    value: Any = None
    error: Exception | None = None


class Store:
    """Results by key. The least recently used go first. It belongs to one thread."""

    def __init__(self, budget: int) -> None:
        self.budget, self.used = budget, 0
        self._kept: OrderedDict[Hashable, Weighed] = OrderedDict()
        self._pending: weakref.WeakValueDictionary[Hashable, _Pending] = weakref.WeakValueDictionary()

    def fetch(self, key: Hashable, make: Callable[[], Work[W]]) -> Work[W]:
        """The result for `key`. Jobs that want it at once share the work, which is dropped if they all leave."""
        if key in self._kept:
            self._kept.move_to_end(key)
            return cast(W, self._kept[key])
        pending = self._pending.setdefault(key, _Pending(make()))
        while pending.value is None:
            if pending.error:
                raise pending.error
            try:
                next(pending.work)
            except StopIteration as end:
                pending.value = end.value
                del self._pending[key]
                self._keep(key, end.value)
            except Exception as error:
                pending.error = error
                del self._pending[key]
            else:
                yield
        return cast(W, pending.value)

    def _keep(self, key: Hashable, value: Weighed) -> None:
        if value.nbytes + OVERHEAD > self.budget:
            return
        self._kept[key] = value
        self.used += value.nbytes + OVERHEAD
        while self.used > self.budget:
            self.used -= self._kept.popitem(last=False)[1].nbytes + OVERHEAD
