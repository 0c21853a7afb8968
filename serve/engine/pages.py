"""Who holds which page of the pool. A page is free, in use by running sequences, or held only by idle prefixes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

Entries = tuple[int, int, int, list[int]]  # of the page table: layer, row, first place, and the pages from there
ByLayer = list[list[int]]
Copies = NDArray[np.int64]  # [n, 2]: pages, from and to


@dataclass(eq=False)
class Holding:
    """One sequence's share of the cache."""

    row: int  # 0 for an idle prefix
    pages: ByLayer
    evicted: list[int]  # by layer
    length: int = 0  # tokens that the model has read, or is reading
    covered: int = 0  # the length up to which the pages suffice

    @property
    def held(self) -> int:
        return sum(map(len, self.pages))

    @property
    def kept(self) -> float:
        """The share of (layer, token) entries still cached."""
        return 1 - sum(self.evicted) / (len(self.evicted) * max(self.length, 1))


class Pages:
    """Pages and rows count from 1.

    By layer, `evicts` says whether its keys can die, and `shares` whether a full page never changes again.
    """

    def __init__(self, total: int, slots: int, rows: int, evicts: Sequence[bool], shares: Sequence[bool]) -> None:
        self.total, self.slots, self.rows, self.evicts, self.shares = total, slots, rows, evicts, shares
        self.free = self.available = total  # available: free, or held only by idle prefixes
        self.give_way: Callable[[], None]  # releases an idle prefix; set by whoever keeps them
        self._holders, self._users = np.zeros((2, total + 1), np.int32)  # by page: all, and those that have a row
        self._returned: list[int] = []  # reused first, so that memory that is never needed is never touched
        self._free_rows = list(range(rows, 0, -1))
        self._news: list[Entries] = []

    def least(self, length: int) -> int:
        """The pages that `length` tokens are sure to need, however many keys die."""
        return sum(1 if evicts else self._count(length) for evicts in self.evicts)

    def empty(self, row: int = 0) -> Holding:
        return Holding(row, [[] for _ in self.evicts], [0] * len(self.evicts))

    def open(self) -> Holding:
        return self.empty(self._free_rows.pop())

    def close(self, holding: Holding) -> None:
        self._release(_flat(holding.pages), bool(holding.row))
        if holding.row:
            self._free_rows.append(holding.row)

    def grow(self, holding: Holding, length: int, spare: int = 0) -> bool:
        """Make room for `length` tokens, unless that would leave fewer than `spare` pages available."""
        layers = zip(holding.pages, holding.evicted, strict=True)
        counts = [max(self._count(length - evicted) - len(pages), 0) for pages, evicted in layers]
        if any(counts) and sum(counts) + spare > self.available:
            return False
        self._extend(holding, self._fresh(counts))
        return True

    def shrink(self, holding: Holding, evicted: list[int], ahead: int = 0) -> None:
        """Take back the pages that an eviction emptied, but for those that `ahead` more tokens would take again."""
        holding.evicted, counts = evicted, [self._count(holding.length + ahead - gone) for gone in evicted]
        self._release(_flat(pages[count:] for pages, count in zip(holding.pages, counts, strict=True)), True)
        holding.pages = [pages[:count] for pages, count in zip(holding.pages, counts, strict=True)]
        self._measure(holding)

    def share(self, source: Holding, target: Holding, length: int) -> None:
        """Give an empty `target` the very pages on which `source` has its first `length` tokens."""
        target.length, target.evicted = length, source.evicted
        self._extend(target, self._leading(source, length))

    def copy(self, source: Holding, target: Holding, length: int, spare: int = 0) -> Copies | None:
        """As `share`, but with fresh pages for those that can change. Returns the pairs to copy, or None if no room."""
        layers, full = self._leading(source, length), length // self.slots
        shared = [pages[: full * shares] for pages, shares in zip(layers, self.shares, strict=True)]
        own = [pages[full * shares :] for pages, shares in zip(layers, self.shares, strict=True)]
        self._hold(pinned := _flat(layers), True)  # or the source itself could give way
        copies = None
        if not any(own) or sum(map(len, own)) + spare <= self.available:
            fresh = self._fresh([len(pages) for pages in own])
            target.length, target.evicted = length, source.evicted
            self._extend(target, [old + new for old, new in zip(shared, fresh, strict=True)])
            copies = np.stack([_flat(own), _flat(fresh)], 1)
        self._release(pinned, True)
        return copies

    def take_news(self) -> list[Entries]:
        """The table's entries that have changed since the last call, in order."""
        news, self._news = self._news, []
        return news

    def audit(self, holdings: Sequence[Holding]) -> None:
        """Raise unless each page is either free or held, and by just these holdings."""
        holders, users = (
            np.bincount(_flat(pages for it in some for pages in it.pages), minlength=self.total + 1)
            for some in (holdings, [it for it in holdings if it.row])
        )
        touched = self.total - self.free + len(self._returned)
        checks = {
            "holders": (holders == self._holders).all() and (users == self._users).all(),
            "free pages": sorted([*self._returned, *np.flatnonzero(holders)]) == list(range(1, touched + 1)),
            "available pages": self.available == self.total - np.count_nonzero(users),
            "rows": sorted(self._free_rows + [it.row for it in holdings if it.row]) == list(range(1, self.rows + 1)),
        }
        if wrong := [name for name, holds in checks.items() if not holds]:
            raise RuntimeError(f"the pool has lost count of its {' and '.join(wrong)}")

    def _count(self, slots: int) -> int:
        return -(-slots // self.slots)

    def _leading(self, holding: Holding, length: int) -> ByLayer:
        return [pages[: self._count(length - gone)] for pages, gone in zip(holding.pages, holding.evicted, strict=True)]

    def _fresh(self, counts: list[int]) -> ByLayer:
        wanted = sum(counts)
        while self.free < wanted:
            self.give_way()
        untouched, staying = self.total - self.free + len(self._returned) + 1, max(len(self._returned) - wanted, 0)
        pages = chain(self._returned[staying:], range(untouched, self.total + 1))
        del self._returned[staying:]
        self.free -= wanted
        return [list(islice(pages, count)) for count in counts]

    def _extend(self, holding: Holding, more: ByLayer) -> None:
        self._hold(_flat(more), bool(holding.row))
        for layer, (pages, new) in enumerate(zip(holding.pages, more, strict=True)):
            if new and holding.row:
                self._news.append((layer, holding.row, len(pages), new))
            pages += new
        self._measure(holding)

    def _hold(self, pages: NDArray[np.int64], in_use: bool) -> None:
        self._holders[pages] += 1
        if in_use:
            self.available -= int(np.count_nonzero(self._users[pages] == 0))
            self._users[pages] += 1

    def _release(self, pages: NDArray[np.int64], in_use: bool) -> None:
        self._holders[pages] -= 1
        if in_use:
            self._users[pages] -= 1
            self.available += int(np.count_nonzero(self._users[pages] == 0))
        freed = pages[self._holders[pages] == 0].tolist()
        self._returned += freed
        self.free += len(freed)

    def _measure(self, holding: Holding) -> None:
        pairs = zip(holding.pages, holding.evicted, strict=True)
        holding.covered = min(len(pages) * self.slots + evicted for pages, evicted in pairs)


def _flat(layers: Iterable[list[int]]) -> NDArray[np.int64]:
    return np.fromiter(chain.from_iterable(layers), np.int64)
