import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heedful.serve.engine.admission import Admission
from heedful.serve.engine.job import Job
from heedful.serve.engine.options import Options
from heedful.serve.engine.scheduler import EVICT_EVERY, Chunking, Scheduler
from heedful.serve.errors import OverloadedError

CHUNKING = Chunking(least=4, most=16, area=256)


def job_of(prompt, new=3, **options):
    return Job(list(range(prompt)), Options(**options), prompt + new)


def play(scheduler):
    """Takes one turn as the worker would, writing token -1."""
    if turn := scheduler.next_turn():
        job = turn.job
        job.fed += len(turn.ids)
        job.output += [-1] * turn.samples
        if len(job.prompt) + len(job.output) == job.max_length:
            scheduler.remove(job)
    return turn


def turns_of(*jobs):
    admission = Admission(10**9)
    scheduler = Scheduler(admission, CHUNKING)
    with admission.changed:
        for job in jobs:
            scheduler.add(job, 1)
        return list(iter(lambda: play(scheduler), None))


def test_the_scheduler_loads_without_torch():
    code = "import sys, heedful.serve.engine.scheduler; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@given(st.integers(1, 200), st.integers(1, 70), st.booleans())
def test_every_token_is_fed_once_and_in_order(prompt, new, attention):
    turns = turns_of(job_of(prompt, new, attention=attention))
    assert [token for turn in turns for token in turn.ids] == [*range(prompt), *[-1] * (new - 1)]
    assert [turn.samples for turn in turns] == [False] * (len(turns) - new) + [True] * new
    assert all(turn.evicts for turn in turns if turn.ids != [-1])
    assert sum(turn.evicts for turn in turns if turn.ids == [-1]) == (new - 1) // EVICT_EVERY
    assert not attention or all(len(turn.ids) == 1 for turn in turns if turn.samples)


def test_chunks_shrink_as_the_cache_grows_and_not_if_keys_die():
    dense, sparse = job_of(128, 1), job_of(128, 1)
    sparse.kept = 0.1
    assert [len(turn.ids) for turn in turns_of(dense)][:6] == [16, 16, 8, 4, 4, 4]
    assert [len(turn.ids) for turn in turns_of(sparse)] == [16] * 8


def test_a_long_prompt_and_a_stream_take_turns():
    long, short = job_of(200), job_of(2, 5)
    assert [turn.job for turn in turns_of(long, short)][:10] == [long, short] * 5


@given(st.lists(st.tuples(st.sampled_from(["add", "add", "turn", "cancel"]), st.integers(0, 1), st.integers(1, 10))))
def test_two_models_share_one_budget_and_every_byte_comes_back(actions):
    admission = Admission(10, max_queue=3, max_running=4)
    schedulers = [Scheduler(admission, CHUNKING), Scheduler(admission, CHUNKING)]
    with admission.changed:
        for action, which, size in actions:
            scheduler = schedulers[which]
            if action == "add" and len(admission.waiting) == 3:
                with pytest.raises(OverloadedError):
                    scheduler.add(job_of(size), size)
            elif action == "add":
                scheduler.add(job_of(size), size)
            elif action == "turn":
                play(scheduler)
            elif jobs := [*scheduler.running, *scheduler.waiting]:
                scheduler.remove(jobs[size % len(jobs)])
            assert admission.reserved <= 10 and len(admission.admitted) <= 4
            assert sum(map(len, schedulers)) == len(admission.admitted) + len(admission.waiting)
            assert scheduler.running.keys() <= admission.admitted.keys()
        while any(map(play, schedulers)):
            pass
    assert not any(schedulers) and not admission.admitted and not admission.waiting


def test_small_jobs_cannot_starve_a_large_one():
    admission = Admission(10)
    with admission.changed:
        for job, size in [("first", 5), ("large", 10), ("small", 1)]:
            admission.enter(job, size)
        assert [*admission.admitted] == ["first"]
        admission.leave("first")
        assert [*admission.admitted] == ["large"]
