import dataclasses
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heedful.serve.engine import prefixes
from heedful.serve.engine.job import Job
from heedful.serve.engine.options import Options
from heedful.serve.engine.pace import Pace
from heedful.serve.engine.pages import Pages
from heedful.serve.engine.prefixes import Prefixes
from heedful.serve.engine.scheduler import BURST, EVICT_EVERY, Scheduler
from heedful.serve.engine.turns import Decode, Evict, Prefill
from heedful.serve.errors import OverloadedError

PACE, SLOTS = Pace(least=4, most=16, area=400, overhead=50, worth=4, prefixes=6), 4


def job_of(prompt, new=3, streamed=False):
    return Job(list(range(prompt)), Options(), prompt + new, streamed)


class World:
    """Plays the runner with a table and pages of its own, and checks every turn against them.

    A slot holds its token and the length at which its history was last written. `shares` turns reuse on.
    """

    def __init__(self, pages=10**4, evicts=(False, False), death=0.0, rows=8, max_queue=None, shares=None, pace=PACE):
        self.pages = Pages(pages, SLOTS, rows, evicts, shares or [False] * len(evicts))
        self.prefixes = Prefixes(self.pages, pace, rewinds=bool(shares and all(shares)), enabled=bool(shares))
        self.failed, self.finished, self.layers = [], [], range(len(evicts))
        self.scheduler = Scheduler(self.pages, self.prefixes, pace, max_queue, self.failed.append)
        self.table, self.slots, self.evicted = {}, {}, {}
        self.death, self.random = death, random.Random(0)

    def run(self, *jobs):
        for job in jobs:
            self.scheduler.add(job)
        return list(iter(self.play, None))

    def play(self):
        turn = self.scheduler.next_turn()
        self.arrange()
        match turn:
            case Prefill(jobs=(job,), row=row):
                if turn.start == turn.layers.start == 0:
                    self.evicted[row] = [0 for _ in self.layers]
                self.feed(job, row, turn.layers, turn.start, turn.stop)
            case Decode():
                for job, row, position in zip(turn.jobs, turn.rows, turn.positions, strict=True):
                    assert position == len(job.prompt) + len(job.output) - 1
                    self.feed(job, row, self.layers, position, position + 1)
                    job.output.append(position + 1)
                    if len(job.prompt) + len(job.output) == job.max_length:
                        self.scheduler.remove(job, keep=True)
                        self.finished.append(job)
            case Evict():
                self.scheduler.evicted(turn, [self.evict(*pair) for pair in zip(turn.rows, turn.lengths, strict=True)])
        self.scheduler.audit()
        return turn

    def arrange(self):
        for layer, row, first, pages in self.pages.take_news():
            self.table |= {(layer, row, place): page for place, page in enumerate(pages, first)}
        for transfer in self.prefixes.take_transfers():
            for source, target in () if transfer.copies is None else transfer.copies:
                self.slots |= {(target, slot): self.slots.get((source, slot)) for slot in range(SLOTS)}
            if not transfer.keeps:
                self.evicted[transfer.row] = [*transfer.prefix.holding.evicted]

    def places(self, layer, row, length):
        return [(self.table[layer, row, n // SLOTS], n % SLOTS) for n in range(length - self.evicted[row][layer])]

    def feed(self, job, row, layers, start, stop):
        """The row must hold just this job's first tokens, with their history as it stands at `start`."""
        for layer in layers:
            before, after = (None, None) if self.pages.shares[layer] else (start, stop)
            tokens, places = job.tokens(0, stop), self.places(layer, row, stop)
            old = len(places) - (stop - start)
            assert [self.slots[place] for place in places[:old]] == [(token, before) for token in tokens[:old]] or (
                self.pages.evicts[layer] and {self.slots[place][1] for place in places[:old]} == {before}
            )
            self.slots |= {place: (token, after) for place, token in zip(places, tokens, strict=False)}

    def evict(self, row, length):
        for layer, evicts in enumerate(self.pages.evicts):
            size = length - self.evicted[row][layer]
            self.evicted[row][layer] += evicts * int((size - 1) * self.death * self.random.random())
        return [*self.evicted[row]]


def test_the_scheduler_loads_without_torch():
    code = "import sys, heedful.serve.engine.scheduler; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


ACTIONS = st.tuples(st.sampled_from(["add", "add", "turns", "turns", "cancel"]), st.integers(1, 60), st.integers(1, 80))


KINDS = st.lists(st.sampled_from(["evicts", "keeps", "shares", "shares"]), min_size=1, max_size=3)


@settings(max_examples=200)
@given(
    st.lists(ACTIONS, min_size=6), st.integers(3, 120), KINDS, st.floats(0, 1), st.booleans(), st.sampled_from([0, 16])
)
def test_every_page_is_accounted_for_and_every_job_ends(actions, pages, kinds, death, reuse, captured):
    evicts, shares = ([kind == name for kind in kinds] for name in ("evicts", "shares"))
    pace = dataclasses.replace(PACE, captured=captured)
    world, jobs, cancelled = World(pages, evicts, death, rows=4, shares=reuse and shares, pace=pace), [], []
    for action, first, second in actions:
        if action == "add":
            jobs.append(Job([*range(first), *[0] * (second % 3)], Options(), first + second % 3 + second))
            world.scheduler.add(jobs[-1])
        elif action == "turns":
            for _ in range(first):
                world.play()
        elif live := [*world.scheduler.running, *world.scheduler.waiting]:
            cancelled.append(live[first % len(live)])
            world.scheduler.remove(cancelled[-1], keep=True)
    world.run()
    assert not world.scheduler and world.pages.available == pages
    assert sorted(map(id, world.finished + world.failed + cancelled)) == sorted(map(id, jobs))
    assert all(len(evicts) * -(-(job.max_length - 1) // SLOTS) > pages for job in world.failed)
    world.prefixes.forget()
    assert world.pages.free == pages


def test_an_audit_finds_a_page_that_was_lost():
    world = World()
    world.scheduler.add(job_of(20))
    world.play()
    next(iter(world.scheduler.running.values())).holding.pages[0].pop()
    with pytest.raises(RuntimeError, match="holders"):
        world.scheduler.audit()


def test_a_long_text_is_kept_before_a_short_question_and_a_long_one(monkeypatch):
    monkeypatch.setattr(prefixes, "QUESTION", 8)
    world = World(shares=[False, True])
    world.run(job_of(200))
    later = [Job([*range(shared), *[0] * 9], Options(), 220) for shared in (195, 170)]
    world.run(*later)
    assert [job.reused for job in later] == [192, 168]


def test_captured_chunks_go_whole_and_a_few_at_a_time():
    world = World(evicts=[True, True], rows=20, pace=dataclasses.replace(PACE, area=64, least=16, captured=16))
    world.scheduler.add(job_of(2, 50, streamed=True))
    for _ in range(5):
        world.play()
    kinds = "".join(type(turn).__name__[0] for turn in world.run(*(job_of(17) for _ in range(2 * BURST))))
    assert kinds.lstrip("D").startswith(("P" * BURST + "ED") * 2)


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


def test_a_prompt_is_let_in_by_what_others_of_its_length_came_to_hold():
    def admitted(death):
        world = World(pages=100, evicts=[True, True], death=death)
        world.run(job_of(80))
        world.scheduler.add(*(job_of(80) for _ in range(8)))
        return len(world.scheduler.running)

    assert admitted(death=0) == 2 and admitted(death=1) >= 4


def test_a_stream_whose_keys_die_asks_for_pages_once_between_evictions(monkeypatch):
    world, asked = World(evicts=[True] * 5, death=0.5), []
    grow = world.pages.grow
    monkeypatch.setattr(
        world.pages, "grow", lambda holding, *rest: asked.append(holding.length) or grow(holding, *rest)
    )
    world.run(job_of(33, 3 * EVICT_EVERY))
    assert 0 < sum(length >= 32 for length in asked) <= 3


def test_the_youngest_is_preempted_once_and_the_order_is_kept():
    world, jobs = World(pages=40), [job_of(4, 70), job_of(4, 70)]
    world.run(*jobs)
    assert world.finished == jobs and world.scheduler.counts.preemptions == 1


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


def test_one_callers_jobs_enter_the_queue_together_or_not_at_all():
    world = World(rows=1, max_queue=2)
    world.scheduler.add(*(job_of(2) for _ in range(5)))
    with pytest.raises(OverloadedError):
        world.scheduler.add(job_of(2), job_of(2))
    assert len(world.scheduler) == 5
