"""Gathers the items of concurrent requests into batches, on a thread of its own."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from heedful.model.threads import release_team
from heedful.serve.errors import OverloadedError

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(eq=False)
class _Job(Generic[Key, Item, Result]):
    key: Key
    items: Sequence[Item]
    results: list[Result] = field(default_factory=list)
    future: Future[list[Result]] = field(default_factory=Future)

    @property
    def left(self) -> int:
        return len(self.items) - len(self.results)


class Batcher(Generic[Key, Item, Result]):
    """Runs `work(key, items)` on items that share a key, such as a model and its options.

    Nothing waits for a batch to fill: what arrives during one batch joins the next. Requests take turns,
    so a short one never waits for a whole document.
    """

    def __init__(self, work: Callable[[Key, list[Item]], Sequence[Result]], size: int, max_queue: int = 1024) -> None:
        self._work, self._size, self._max_queue = work, size, max_queue
        self._jobs: deque[_Job[Key, Item, Result]] = deque()
        self._changed = threading.Condition()
        self._unanswered: set[_Job[Key, Item, Result]] = set()  # in `_jobs` or in the running batch
        self._closing = False
        self._thread: threading.Thread | None = None

    async def run(self, key: Key, items: Sequence[Item]) -> list[Result]:
        """A result per item, in order. Cancelling drops the items that have not run."""
        if not items:
            return []
        job: _Job[Key, Item, Result] = _Job(key, items)
        with self._changed:
            if len(self._unanswered) >= self._max_queue:
                raise OverloadedError(f"{self._max_queue} requests are waiting already; try again later")
            if self._thread is None:
                self._thread = threading.Thread(target=self._loop, name="batcher", daemon=True)
                self._thread.start()
            self._unanswered.add(job)
            self._jobs.append(job)
            self._changed.notify()
        try:
            return await asyncio.wrap_future(job.future)
        finally:
            with self._changed:
                self._unanswered.remove(job)
                if job in self._jobs:
                    self._jobs.remove(job)

    def close(self) -> None:
        """Stop after the batch in hand, and cancel what is left. A later `run` starts afresh."""
        with self._changed:
            thread, self._closing = self._thread, True
            self._changed.notify()
        if thread is not None:
            thread.join()
        with self._changed:
            for job in self._jobs:
                job.future.cancel()
            self._thread, self._closing = None, False

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        """For the router that owns this batcher: closes it when the server stops."""
        with contextlib.closing(self):
            yield

    def _loop(self) -> None:
        while True:
            with self._changed:
                if not self._jobs:
                    release_team()
                self._changed.wait_for(lambda: self._jobs or self._closing)
                if self._closing:
                    return
                shares = self._take()
            self._run(shares)
            with self._changed:
                self._jobs.extend(job for job in shares if not job.future.done())

    def _take(self) -> dict[_Job[Key, Item, Result], int]:
        """How many items each job puts into the next batch: equal shares, and the rest to those with more."""
        first = self._jobs[0]
        jobs = [job for job in self._jobs if job.key == first.key][: self._size]
        shares, room = {}, self._size
        for served, job in enumerate(sorted(jobs, key=lambda job: job.left)):
            shares[job] = min(job.left, room // (len(jobs) - served))
            room -= shares[job]
        if shares[first] == first.left:  # about to be answered, so not slowed down by a document, whose turn is next
            shares = {job: n for job, n in shares.items() if n == job.left}
        self._jobs = deque(job for job in self._jobs if job not in shares)
        return {job: n for job, n in shares.items() if not job.future.done()}

    def _run(self, shares: dict[_Job[Key, Item, Result], int]) -> None:
        if not shares:
            return
        items = [item for job, n in shares.items() for item in job.items[len(job.results) : len(job.results) + n]]
        try:
            results = iter([result for _, result in zip(items, self._work(next(iter(shares)).key, items), strict=True)])
        except Exception as error:
            for job, n in shares.items():
                if len(shares) > 1:  # find whose item it was, so that the others don't fail with it
                    self._run({job: n})
                else:
                    with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
                        job.future.set_exception(error)
            return
        for job, n in shares.items():
            job.results.extend(next(results) for _ in range(n))
            if not job.left:
                with contextlib.suppress(InvalidStateError):
                    job.future.set_result(job.results)
