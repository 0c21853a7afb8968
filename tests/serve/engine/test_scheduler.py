import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heedful.serve.engine.job import Job
from heedful.serve.engine.options import Options
from heedful.serve.engine.pages import Pages
from heedful.serve.engine.scheduler import EVICT_EVERY, Pace, Scheduler
from heedful.serve.engine.turns import Decode, Evict, Prefill
from heedful.serve.errors import OverloadedError

PACE, SLOTS = Pace(least=4, most=16, area=400, overhead=50), 4


def job_of(prompt, new=3):
    return Job(list(range(prompt)), Options(), prompt + new)


class World:
    """Plays the runner with a table and counts of its own, and checks every turn against them."""

    def __init__(self, pages=10**6, evicts=(False, False), death=0.0, rows=8, max_queue=None):
        self.pages, self.failed, self.finished = Pages(pages, SLOTS, rows, evicts), [], []
        self.scheduler = Scheduler(self.pages, PACE, max_queue, self.failed.append)
        self.table, self.read, self.sizes, self.layers = {}, {}, {}, range(len(evicts))
        self.death, self.random = death, random.Random(0)

    def run(self, *jobs):
        for job in jobs:
            self.scheduler.add(job)
        return list(iter(self.play, None))

    def play(self):
        turn = self.scheduler.next_turn()
        self.table |= self.pages.take_news()
        match turn:
            case Prefill(row=row):
                if turn.start == turn.layers.start == 0:
                    self.read[row], self.sizes[row] = [0 for _ in self.layers], [0 for _ in self.layers]
                self.feed(row, turn.layers, turn.start, turn.stop)
            case Decode():
                for job, row, position in zip(turn.jobs, turn.rows, turn.positions, strict=True):
                    assert position == len(job.prompt) + len(job.output) - 1
                    self.feed(row, self.layers, position, position + 1)
                    job.output.append(-1)
                    if len(job.prompt) + len(job.output) == job.max_length:
                        self.scheduler.remove(job)
                        self.finished.append(job)
            case Evict():
                self.scheduler.evicted(turn, [self.evict(*pair) for pair in zip(turn.rows, turn.lengths, strict=True)])
        self.audit()
        return turn

    def feed(self, row, layers, start, stop):
        for layer in layers:
            assert self.read[row][layer] == start
            self.read[row][layer] = stop
            self.sizes[row][layer] += stop - start

    def evict(self, row, length):
        assert self.read[row] == [length for _ in self.layers]
        for layer, evicts in enumerate(self.pages.evicts):
            self.sizes[row][layer] -= evicts * int((self.sizes[row][layer] - 1) * self.death * self.random.random())
        return [length - size for size in self.sizes[row]]

    def audit(self):
        """Every page is free or in exactly one place, and every slot in use lies on a page that the table knows."""
        runs = self.scheduler.running.values()
        held = [page for run in runs for pages in run.holding.pages for page in pages]
        assert len(set(held)) == len(held) == self.pages.total - self.pages.free
        assert all(1 <= page <= self.pages.total for page in held)
        assert len({run.holding.row for run in runs}) == len(runs) <= self.pages.rows
        for run in (run for run in runs if run.holding.held):
            for layer, pages in enumerate(run.holding.pages):
                assert [self.table[layer, run.holding.row, place] for place in range(len(pages))] == pages
                assert self.sizes[run.holding.row][layer] <= len(pages) * SLOTS


def test_the_scheduler_loads_without_torch():
    code = "import sys, heedful.serve.engine.scheduler; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


ACTIONS = st.tuples(st.sampled_from(["add", "add", "turns", "turns", "cancel"]), st.integers(1, 60), st.integers(1, 80))


@settings(max_examples=150)
@given(st.lists(ACTIONS), st.integers(3, 90), st.lists(st.booleans(), min_size=1, max_size=3), st.floats(0, 1))
def test_every_page_is_accounted_for_and_every_job_ends(actions, pages, evicts, death):
    world, jobs, cancelled = World(pages, evicts, death, rows=4), [], []
    for action, first, second in actions:
        if action == "add":
            jobs.append(job_of(first, second))
            world.scheduler.add(jobs[-1])
        elif action == "turns":
            for _ in range(first):
                world.play()
        elif live := [*world.scheduler.running, *world.scheduler.waiting]:
            cancelled.append(live[first % len(live)])
            world.scheduler.remove(cancelled[-1])
    world.run()
    assert not world.scheduler and world.pages.free == pages
    assert sorted(map(id, world.finished + world.failed + cancelled)) == sorted(map(id, jobs))
    assert all(len(evicts) * -(-(job.max_length - 1) // SLOTS) > pages for job in world.failed)


def test_chunks_shrink_as_the_cache_grows_and_less_if_keys_die():
    def chunks(**world):
        turns = World(evicts=[True], **world).run(job_of(129, 1))
        return [turn.stop - turn.start for turn in turns if isinstance(turn, Prefill)]

    assert chunks()[:7] == [16, 16, 12, 8, 4, 4, 4]
    assert len(chunks(death=1)) < len(chunks()) / 2


def test_a_stream_gets_a_token_between_any_two_slices_of_a_long_prompt():
    stream, long = job_of(2, 500), job_of(200)
    turns = World().run(stream, long)
    slices = [place for place, turn in enumerate(turns) if isinstance(turn, Prefill) and long in turn.jobs]
    assert all(stream in turns[place + 1].jobs for place in slices[1:])
    assert any(len(turns[place].layers) == 1 for place in slices)


def test_a_short_prompt_does_not_wait_for_a_long_one():
    world, long, short = World(), job_of(500), job_of(20)
    world.run(long, short)
    assert world.finished == [short, long]


def test_eviction_follows_each_chunk_and_comes_round_while_decoding():
    turns = World(evicts=[True]).run(job_of(33, 2 * EVICT_EVERY + 1))
    lengths = [turn.lengths[0] for turn in turns if isinstance(turn, Evict)]
    assert lengths == [16, 32, 32 + EVICT_EVERY, 32 + 2 * EVICT_EVERY]


def test_eviction_turns_into_more_streams():
    def widest(death):
        turns = World(pages=100, evicts=[True, True], death=death).run(*(job_of(150, 200) for _ in range(8)))
        return max(len(turn.jobs) for turn in turns if isinstance(turn, Decode))

    assert widest(death=0) <= 2 and widest(death=1) >= 5


def test_the_youngest_is_preempted_once_and_the_order_is_kept():
    world, jobs = World(pages=40), [job_of(4, 70), job_of(4, 70)]
    world.run(*jobs)
    assert world.finished == jobs and world.scheduler.preemptions == 1


def test_small_jobs_cannot_starve_a_large_one():
    world, jobs = World(pages=40), [job_of(40), job_of(70), job_of(2)]
    for job in jobs:
        world.scheduler.add(job)
    assert [*world.scheduler.running] == jobs[:1]


def test_the_queue_is_bounded():
    world = World(rows=1, max_queue=2)
    for _ in range(3):
        world.scheduler.add(job_of(2))
    with pytest.raises(OverloadedError, match="2 requests waiting"):
        world.scheduler.add(job_of(2))
    world.run()
    assert len(world.finished) == 3
