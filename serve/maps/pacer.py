"""Runs the server's maps on one thread, a slice at a time, and leaves most of the time to running streams."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import torch

from heedful.kernels.maps.trace import Work
from heedful.model.threads import release_team
from heedful.serve.engine.limits import MAX_QUEUE
from heedful.serve.errors import OverloadedError

T = TypeVar("T")

SLICE = 0.02  # seconds of work, after which the next map has its turn
REST = 3  # while streams run, a slice is followed by a pause this many times as long
GRACE = 0.05  # seconds of work that a map gets without any pause, so that small ones stay quick
MAX_RUNNING = 4  # maps that take turns; each holds a layer's states beside the store


class Pacer:
    def __init__(self, busy: Callable[[], bool]) -> None:
        self._busy = busy  # whether any stream is running
        self._thread = ThreadPoolExecutor(1, "maps")
        self._running, self._unanswered = asyncio.Semaphore(MAX_RUNNING), 0
        self._resume_at = 0.0  # one pause holds for all maps

    async def run(self, work: Work[T], device: torch.device) -> T:
        """Cancelling ends the work after the piece in hand."""
        if self._unanswered >= MAX_QUEUE:
            raise OverloadedError(f"{MAX_QUEUE} maps are waiting already; try again later")
        self._unanswered += 1
        try:
            async with self._running:
                spent = 0.0
                while True:
                    result, took = await asyncio.wrap_future(self._thread.submit(self._slice, work, device))
                    if result:
                        return result[0]
                    spent += took
                    self._resume_at = max(self._resume_at, time.monotonic()) + REST * took if self._busy() else 0
                    while spent > GRACE and self._busy() and (left := self._resume_at - time.monotonic()) > 0:
                        await asyncio.sleep(min(left, SLICE))
        finally:
            self._unanswered -= 1
            self._thread.submit(work.close)
            self._thread.submit(release_team)

    def _slice(self, work: Work[T], device: torch.device) -> tuple[list[T], float]:
        """The result in a list, if the work has ended, and the seconds that this slice took."""
        start = time.monotonic()
        with computing_on(device):
            try:
                while time.monotonic() < start + SLICE:
                    next(work)
                    if device.type == "cuda" and self._busy():  # or queued kernels would hold up the streams
                        torch.cuda.current_stream().synchronize()
            except StopIteration as end:
                return [end.value], 0.0
        return [], time.monotonic() - start


@contextlib.contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):  # -1 leaves CUDA alone
        yield


def finish(work: Work[T], device: torch.device) -> T:
    """Do all of `work` now, on the caller's thread."""
    with computing_on(device), contextlib.closing(work):
        try:
            while True:
                next(work)
        except StopIteration as end:
            return cast(T, end.value)
