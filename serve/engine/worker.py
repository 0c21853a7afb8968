"""The thread that runs one model's jobs: choose a turn, compute it, record it.

On a GPU a decode step is launched before the one ahead of it is recorded, so the device never waits for Python.
A job that has just stopped may therefore take one step too many, whose token is dropped.
"""

import atexit
import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

from heedful.model.errors import InputError
from heedful.model.threads import release_team
from heedful.model.tokenizer import Tokenizer
from heedful.serve.engine.decoder import Launched
from heedful.serve.engine.job import Job, ignore
from heedful.serve.engine.results import Stats
from heedful.serve.engine.runner import Runner
from heedful.serve.engine.scheduler import Scheduler
from heedful.serve.engine.turns import Decode, Evict, Prefill, Turn
from heedful.serve.errors import GenerationError, UnavailableError

PATIENCE = 60.0  # seconds for which a paused stream may keep its cache
LINGER = 2.0  # seconds after which an idle thread ends, so that an engine needs no closing

log = logging.getLogger("heedful")
_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    for worker in [*_workers]:
        worker.close()


class Worker:
    def __init__(self, runner: Runner, tokenizer: Tokenizer, max_queue: int | None) -> None:
        self._runner, self._tokenizer = runner, tokenizer
        self._unfit: list[Job] = []
        self.scheduler = Scheduler(runner.new_pages(), runner.pace, max_queue, self._unfit.append)
        self.stopped: str | None = None  # why it takes no more jobs
        self._changed = threading.Condition()  # guards the scheduler
        self._ahead: Launched | None = None
        self._check_at = 0.0  # when to look next for jobs that were cancelled or abandoned
        self._read = self._written = 0
        self._thread: threading.Thread | None = None
        _workers.add(self)

    def add(self, job: Job, *, queue_freely: bool = False) -> None:
        release_team()  # the caller's, from loading the model
        with self._changed:
            if self.stopped:
                raise UnavailableError(self.stopped)
            self.scheduler.add(job, queue_freely=queue_freely)
            job.alert = self._alerted
            self._changed.notify()
            if not self._thread:
                self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)
                self._thread.start()

    def stats(self) -> Stats:
        with self._changed:
            scheduler, pages = self.scheduler, self.scheduler.pages
            jobs = (
                len(scheduler.running),
                sum(run.decoding for run in scheduler.running.values()),
                len(scheduler.waiting),
            )
            return Stats(*jobs, pages.total, pages.free, self._read, self._written, scheduler.preemptions)

    def close(self) -> None:
        with self._changed:
            self.stopped = self.stopped or "the engine has been closed"
            self._changed.notify()
            thread = self._thread
        if thread:
            thread.join()
        self._runner.close()

    def _alerted(self, job: Job) -> None:
        """A cancelled job leaves the queue at once. One that is running may be in mid-turn, so the loop drops it."""
        with self._changed:
            if job.future.done() and job in self.scheduler.waiting:
                self.scheduler.remove(job)
            self._check_at = 0
            self._changed.notify()

    def _loop(self) -> None:
        try:
            with self._runner.session():
                while self._cycle():
                    pass
        except BaseException:
            log.exception("the engine has died")
            self.stopped = "the engine has died; the log has the cause"
        if self.stopped:
            with self._changed:
                for job in [*self.scheduler.waiting, *self.scheduler.running]:
                    self._drop(job, UnavailableError(self.stopped))

    def _cycle(self) -> bool:
        """Take one turn, or wait for one. False once it has been idle for a while."""
        with self._changed:
            if self.stopped:
                return False
            turn = self._choose()
            if not (turn or self._ahead):
                release_team()
                woken = self._changed.wait(PATIENCE / 10 if self.scheduler else LINGER)
                if not (woken or self.scheduler):
                    self._thread = None
                    return False
                return True
            self._runner.assign(self.scheduler.pages.take_news())
        behind, self._ahead = self._ahead, None
        if isinstance(turn, Decode):
            with self._failing(turn.jobs):
                self._ahead = self._runner.decode(turn)
            if not self._runner.runs_ahead:
                behind, self._ahead = self._ahead, None
        if behind:
            self._record(behind)
        if isinstance(turn, Prefill) and turn.jobs[0].future.done():
            self._drop(turn.jobs[0])  # at once, or it would go on to decode from a row that was never filled
        elif isinstance(turn, Prefill):
            with self._failing(turn.jobs):
                self._read += self._runner.prefill(turn)
        elif isinstance(turn, Evict):
            with self._failing(turn.jobs):
                counts = self._runner.evict(turn)
                with self._changed:
                    self.scheduler.evicted(turn, counts)
        return True

    def _choose(self) -> Turn | None:
        if (now := time.monotonic()) >= self._check_at:
            self._check_at = now + PATIENCE / 20
            for job in [*self.scheduler.running]:
                if job.future.done():
                    self._drop(job)
                elif job.paused and now - job.written_at > PATIENCE:
                    self._drop(job, GenerationError(f"the stream was not read for {PATIENCE:g} seconds"))
        turn = self.scheduler.next_turn()
        while self._unfit:
            job = self._unfit.pop()
            tokens = f"{len(job.prompt)} prompt tokens and {job.launched} new ones"
            self._drop(job, InputError(f"{tokens} leave no room in {self._runner.size}, even after eviction"))
        self._runner.keep_only(self.scheduler.running)
        return turn

    def _record(self, step: Launched) -> None:
        with self._failing(step.jobs):
            for job, token in zip(step.jobs, step.tokens(), strict=True):
                if job.finish_reason or job.alert is ignore:  # it has ended since the launch
                    continue
                if token is None:
                    self._drop(job, GenerationError("the model's logits are not finite"))
                    continue
                job.record(token, self._tokenizer)
                self._written += 1
                if job.finish_reason:
                    self._drop(job)  # first, so that whoever sees the result finds its room free
                    job.finish()

    @contextlib.contextmanager
    def _failing(self, jobs: Sequence[Job]) -> Iterator[None]:
        """An exception fails these jobs and no others, unless it has broken the device."""
        try:
            yield
        except Exception as error:
            log.exception("a generation step failed")
            self._runner.check()
            for job in jobs:
                self._drop(
                    job, GenerationError(f"generation failed with {type(error).__name__}; the log has the cause")
                )

    def _drop(self, job: Job, error: Exception | None = None) -> None:
        job.alert = ignore  # or the job would keep the worker and its model in memory
        with self._changed:
            self.scheduler.remove(job)
        if error:
            job.fail(error)
