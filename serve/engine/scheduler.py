"""Whose turn it is, and how many tokens it gets. Lists and integers only."""

from collections import OrderedDict
from dataclasses import dataclass

from heedful.serve.engine.admission import Admission
from heedful.serve.engine.job import Job

EVICT_EVERY = 32  # decode steps


@dataclass(frozen=True)
class Chunking:
    """How much of a prompt one turn reads. Attention costs queries × keys, so chunks shrink as the cache grows."""

    least: int
    most: int
    area: int  # queries × cached keys per layer

    def size(self, keys: int) -> int:
        return max(self.least, min(self.most, self.area // max(keys, 1)) // self.least * self.least)


@dataclass(frozen=True)
class Turn:
    """One call of the model: a chunk of a prompt, or a decode step."""

    job: Job
    ids: list[int]  # they continue from position `job.fed`
    samples: bool  # whether a new token follows them
    evicts: bool


class Scheduler:
    """One model's jobs. Those that are admitted take turns. The caller holds `admission.changed`."""

    def __init__(self, admission: Admission, chunking: Chunking) -> None:
        self._admission, self._chunking = admission, chunking
        self.waiting: OrderedDict[Job, None] = OrderedDict()
        self.running: OrderedDict[Job, None] = OrderedDict()  # the next to run comes first

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, job: Job, cache_bytes: int) -> None:
        self._admission.enter(job, cache_bytes)
        self.waiting[job] = None

    def remove(self, job: Job) -> None:
        self.waiting.pop(job, None)
        self.running.pop(job, None)
        self._admission.leave(job)

    def next_turn(self) -> Turn | None:
        """None if every job waits, for room in the cache or for its reader."""
        while self.waiting and next(iter(self.waiting)) in self._admission.admitted:
            self.running[self.waiting.popitem(last=False)[0]] = None
        job = next((job for job in self.running if not job.paused), None)
        if job is None:
            return None
        self.running.move_to_end(job)
        return self._decode(job) if job.output else self._prefill(job)

    def _prefill(self, job: Job) -> Turn:
        stop = min(job.fed + self._chunking.size(round(job.fed * job.kept)), len(job.prompt))
        if job.options.attention and job.fed + 1 < stop == len(job.prompt):
            stop -= 1  # weights are worked out for a lone query, so the prompt's last token is a step of its own
        return Turn(job, job.prompt[job.fed : stop], samples=stop == len(job.prompt), evicts=True)

    def _decode(self, job: Job) -> Turn:
        return Turn(job, job.output[-1:], samples=True, evicts=len(job.output) % EVICT_EVERY == 0)
