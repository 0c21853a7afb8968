import asyncio
import contextlib
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heedful.serve.batcher import Batcher
from heedful.serve.errors import OverloadedError


class Work:
    """Multiplies by the key, and waits in its first batch until `go` is set."""

    def __init__(self):
        self.batches, self.started, self.go = [], threading.Event(), threading.Event()

    def __call__(self, key, items):
        self.batches.append(items)
        self.started.set()
        assert self.go.wait(30)
        return [key * item for item in items if item != "drop"]


def play(scenario, size=4, **options):
    """Runs `scenario(submit, work, first)` while the batcher is busy with a first request of six zeros."""
    work = Work()

    async def main(batcher):
        async def submit(key, items):
            task = asyncio.create_task(batcher.run(key, items))
            await asyncio.sleep(0)
            return task

        first = await submit(1, [0] * 6)
        await asyncio.to_thread(work.started.wait)
        try:
            await asyncio.wait_for(scenario(submit, work, first), 30)
        finally:
            work.go.set()

    with contextlib.closing(Batcher(work, size, **options)) as batcher:
        asyncio.run(main(batcher))
    return work.batches


@given(st.lists(st.tuples(st.integers(1, 3), st.lists(st.integers(), max_size=12)), max_size=8), st.integers(1, 5))
def test_each_request_gets_its_own_results_in_order(requests, size):
    async def scenario(submit, work, first):
        tasks = [await submit(key, items) for key, items in requests]
        work.go.set()
        assert await asyncio.gather(*tasks) == [[key * item for item in items] for key, items in requests]

    assert max(map(len, play(scenario, size))) <= size


def test_waiting_requests_share_a_batch_and_a_short_one_overtakes_a_long_one():
    async def scenario(submit, work, first):
        tasks = [await submit(1, [7] * 9), await submit(1, [8]), await submit(2, [9])]
        work.go.set()
        await asyncio.gather(first, *tasks)

    batches = play(scenario)
    assert sorted(batches[1]) == [0, 7, 7, 8]
    assert batches[2] == [9]


def test_short_requests_run_without_the_long_one_which_then_has_its_turn():
    async def scenario(submit, work, first):
        tasks = [await submit(1, [7]), await submit(1, [8]), await submit(1, [9] * 5)]
        work.go.set()
        await asyncio.gather(first, *tasks)

    assert play(scenario)[1:3] == [[7, 8], [0, 0, 9, 9]]


@pytest.mark.parametrize(("item", "error"), [(None, TypeError), ("drop", ValueError)])
def test_a_failure_reaches_only_its_own_request(item, error):
    async def scenario(submit, work, first):
        bad, good = await submit(2, [item]), await submit(2, [5])
        work.go.set()
        assert await good == [10]
        with pytest.raises(error):
            await bad

    play(scenario)


def test_cancelling_drops_the_work_whether_running_or_waiting():
    async def scenario(submit, work, first):
        waiting = await submit(1, [7])
        first.cancel(), waiting.cancel()
        await asyncio.wait([first, waiting])
        last = await submit(1, [8])
        work.go.set()
        assert await last == [8]

    assert play(scenario) == [[0] * 4, [8]]


def test_a_full_queue_refuses_and_a_cancelled_request_frees_its_place():
    async def scenario(submit, work, first):
        second = await submit(1, [1])
        with pytest.raises(OverloadedError, match="2 requests"):
            await (await submit(1, [2]))
        second.cancel()
        await asyncio.wait([second])
        third = await submit(1, [3])
        work.go.set()
        assert await third == [3]

    play(scenario, max_queue=2)


def test_closing_cancels_what_is_left_and_the_batcher_can_start_again():
    async def main():
        batcher = Batcher(lambda key, items: time.sleep(0.01) or items, 1)
        long = asyncio.create_task(batcher.run(1, range(100_000)))
        await asyncio.sleep(0)
        batcher.close()
        with pytest.raises(asyncio.CancelledError):
            await long
        assert await asyncio.wait_for(batcher.run(1, [5]), 30) == [5]
        batcher.close()

    asyncio.run(main())
