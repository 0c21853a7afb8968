"""Idle prefixes: the cache as it stood at some point of an earlier sequence, for a later prompt to go on from.

A softmax layer's full pages never change, so they are shared. Other layers' histories move on with every query, and
their keys die, so a prefix holds a copy, which is good for that one length. A model of softmax layers alone `rewinds`:
a prompt can go on from any page of a prefix.
"""

import bisect
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np

from heedful.serve.engine.job import TOKEN_BYTES, Job
from heedful.serve.engine.pace import Pace
from heedful.serve.engine.pages import Copies, Holding, Pages

QUESTION = 128  # tokens at the end of a prompt that the next one is likely to replace


@dataclass(eq=False)
class Prefix:
    holding: Holding
    last_keys: Any = None  # what key shift carries; the runner's business


@dataclass(frozen=True)
class Transfer:
    """For the runner to do before the next turn: keep a row as a prefix, or start a row from one."""

    prefix: Prefix
    row: int
    keeps: bool
    copies: Copies | None


class Prefixes:
    def __init__(self, pages: Pages, pace: Pace, *, rewinds: bool, enabled: bool = True) -> None:
        self._pages, self._pace, self.rewinds, self._enabled = pages, pace, rewinds, enabled
        self.kept: OrderedDict[bytes, Prefix] = OrderedDict()  # by `Job.key`, the least recently used first
        self._sorted: list[bytes] = []
        self._transfers: list[Transfer] = []
        pages.give_way = self._give_way

    def gives(self, job: Job) -> bool:
        """Whether a running job's cache may be kept. A watched job has its logits on its pages, so it shares none."""
        return self._enabled and not (job.options.attention and any(self._pages.shares))

    def takes(self, job: Job) -> bool:
        """Whether it may skip part of its prompt. To score a prompt, the model must read all of it."""
        return self.gives(job) and not job.options.decoder_input_details

    def restore(self, job: Job, holding: Holding) -> None:
        """Start an empty holding from the longest prefix that serves, if any does."""
        wanted = job.key(len(job.prompt) - 1)
        if self.rewinds:
            common, key = self._closest(wanted)
            length = self._whole_pages(common)
        else:
            key = max(filter(wanted.startswith, self._sorted), key=len, default=b"")
            length = len(key) // TOKEN_BYTES
        if length:
            self.kept.move_to_end(key)
            prefix = self.kept[key]
            copies = self._pages.copy(prefix.holding, holding, length)
            if copies is None:  # there is no room for two, so the job takes the prefix itself
                self._pages.share(prefix.holding, holding, length)
                self._drop(key)
            self._transfers.append(Transfer(prefix, holding.row, False, copies))

    def cuts(self, job: Job, start: int) -> set[int]:
        """The lengths at which a prompt that is read from `start` is worth a copy.

        They are where it parts from an earlier one, and before a question at its end, short or long.
        """
        if self.rewinds or not self.gives(job):
            return set()
        length, cuts = len(job.prompt), set[int]()
        places = [self._closest(job.key(length - 1))[0], length - QUESTION]
        if length >= 16 * QUESTION:
            places.append(length - max(4 * QUESTION, length // 32))
        for place in sorted(map(self._whole_pages, places)):
            if place - start >= self._pace.worth and all(place - cut > QUESTION for cut in cuts):
                cuts.add(place)
        return cuts

    def meeting(self, job: Job, leader: Job) -> int:
        """The length at which `leader` should keep its cache for `job`, if that is at least half its prompt, or 0."""
        length = len(job.prompt) - 1
        if length < self._pages.slots or not self.gives(leader) or not leader.begins_with(job.key(length // 2)):
            return 0
        common = _common(job.key(length), leader.key(len(leader.prompt) - 1))
        if common == length and not self.rewinds:
            return common
        return self._whole_pages(common) if self.rewinds or common >= self._pace.worth else 0

    def keep(self, job: Job, holding: Holding, *, ended: bool, spare: int = 0) -> None:
        """Keep a job's cache as it stands: the pages themselves if it has `ended`, or else a copy, if there is room."""
        length = self._whole_pages(holding.length) if self.rewinds else holding.length
        if length < self._pages.slots or not self.gives(job):
            return
        key, prefix = job.key(length), Prefix(self._pages.empty())
        common, closest = self._closest(key)
        if key in self.kept or (self.rewinds and common == length):
            self.kept.move_to_end(closest if self.rewinds else key)
            return
        copies = None
        if ended:
            self._pages.share(holding, prefix.holding, length)
        elif (copies := self._pages.copy(holding, prefix.holding, length, spare)) is None:
            return
        if self.rewinds and closest in self.kept and key.startswith(closest):
            self._drop(closest)
        self.kept[key] = prefix
        bisect.insort(self._sorted, key)
        self._transfers.append(Transfer(prefix, holding.row, True, copies))
        if len(self.kept) > self._pace.prefixes:
            self._give_way()

    def forget(self, job: Job | None = None) -> None:
        """Drop the prefixes that lead to a job's prompt, or else all."""
        for key in [key for key in self.kept if job is None or job.begins_with(key)]:
            self._drop(key)

    def take_transfers(self) -> list[Transfer]:
        transfers, self._transfers = self._transfers, []
        return transfers

    def _closest(self, key: bytes) -> tuple[int, bytes]:
        """The most tokens that a prefix shares with `key`, and its own key. In sorted order it is a neighbour."""
        place = bisect.bisect(self._sorted, key)
        near = self._sorted[max(place - 1, 0) : place + 1]
        return max(((_common(key, other), other) for other in near), default=(0, b""))

    def _whole_pages(self, length: int) -> int:
        return length - length % self._pages.slots

    def _give_way(self) -> None:
        self._drop(next(iter(self.kept)))

    def _drop(self, key: bytes) -> None:
        del self._sorted[bisect.bisect_left(self._sorted, key)]
        self._pages.close(self.kept.pop(key).holding)


def _common(first: bytes, second: bytes) -> int:
    """How many tokens two keys begin with alike."""
    size = min(len(first), len(second))
    unlike = np.frombuffer(first, np.uint8, size) != np.frombuffer(second, np.uint8, size)
    return (int(unlike.argmax()) if unlike.any() else size) // TOKEN_BYTES
