"""Who holds which page of the pool. Lists and integers only."""

from collections.abc import Sequence
from dataclasses import dataclass

Entry = tuple[int, int, int]  # of the page table: layer, row, place


@dataclass(eq=False)
class Holding:
    """One sequence's share of the cache."""

    row: int
    pages: list[list[int]]  # by layer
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
    """Pages and rows count from 1. `evicts` says by layer whether its keys can die."""

    def __init__(self, total: int, slots: int, rows: int, evicts: Sequence[bool]) -> None:
        self.total, self.slots, self.rows, self.evicts = total, slots, rows, evicts
        self.free = total
        self._returned: list[int] = []  # reused first, so that memory that is never needed is never touched
        self._free_rows = list(range(rows, 0, -1))
        self._news: dict[Entry, int] = {}

    def least(self, length: int) -> int:
        """The pages that `length` tokens are sure to need, however many keys die."""
        return sum(1 if evicts else self._count(length) for evicts in self.evicts)

    def open(self) -> Holding:
        return Holding(self._free_rows.pop(), [[] for _ in self.evicts], [0] * len(self.evicts))

    def close(self, holding: Holding) -> None:
        for pages in holding.pages:
            self._shorten(pages, 0)
        self._free_rows.append(holding.row)

    def grow(self, holding: Holding, length: int, spare: int = 0) -> bool:
        """Make room for `length` tokens, unless that would leave fewer than `spare` pages free."""
        counts = [self._count(length - evicted) for evicted in holding.evicted]
        wanted = sum(max(count - len(pages), 0) for count, pages in zip(counts, holding.pages, strict=True))
        if wanted and wanted + spare > self.free:
            return False
        for layer, (count, pages) in enumerate(zip(counts, holding.pages, strict=True)):
            for place in range(len(pages), count):
                pages.append(self._returned.pop() if self._returned else self.total - self.free + 1)
                self._news[layer, holding.row, place] = pages[-1]
                self.free -= 1
        self._measure(holding)
        return True

    def shrink(self, holding: Holding, evicted: list[int]) -> None:
        """Take back the pages that an eviction emptied."""
        holding.evicted = evicted
        for pages, gone in zip(holding.pages, evicted, strict=True):
            self._shorten(pages, self._count(holding.length - gone))
        self._measure(holding)

    def take_news(self) -> dict[Entry, int]:
        """The table's entries that have changed since the last call."""
        news, self._news = self._news, {}
        return news

    def _count(self, slots: int) -> int:
        return -(-slots // self.slots)

    def _shorten(self, pages: list[int], count: int) -> None:
        self._returned += pages[count:]
        self.free += len(pages[count:])
        del pages[count:]

    def _measure(self, holding: Holding) -> None:
        pairs = zip(holding.pages, holding.evicted, strict=True)
        holding.covered = min(len(pages) * self.slots + evicted for pages, evicted in pairs)
