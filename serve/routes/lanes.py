"""Threads for work that is too slow for the event loop, with a lane for each size of job."""

import asyncio
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Lanes:
    """A small job never waits for a large one, and few large ones hold their memory at once."""

    def __init__(self, name: str, threads: Mapping[float, int]) -> None:
        """`threads` gives each lane's number of threads by its largest size, in rising order up to infinity."""
        self._pools = {largest: ThreadPoolExecutor(count, name) for largest, count in threads.items()}

    async def run(self, size: int, work: Callable[..., T], *args: Any) -> T:
        pool = next(pool for largest, pool in self._pools.items() if size <= largest)
        return await asyncio.get_running_loop().run_in_executor(pool, work, *args)


TOKENS = Lanes("tokens", {2**15: 4, 2**20: 2, math.inf: 1})  # by bytes of text; a tokenizer needs 150 times as many
