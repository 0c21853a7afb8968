"""The thread that runs one model's jobs: choose a turn, compute it, record it.

On a GPU a decode step is launched before the one ahead of it is recorded, so the device never waits for Python.
A job that has just stopped may therefore take one step too many, whose token is dropped.
"""

import atexit
import contextlib
import copy
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence

from heedful.model.errors import InputError, is_out_of_memory
from heedful.model.lm import LanguageModel
from heedful.model.threads import release_team
from heedful.serve.engine.decoder import Launched
from heedful.serve.engine.job import Job, ignore
from heedful.serve.engine.pages import Entries
from heedful.serve.engine.prefixes import Transfer
from heedful.serve.engine.results import Stats, Timing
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
    def __init__(self, runner: Runner, model: LanguageModel, max_queue: int | None) -> None:
        self._runner, self._tokenizer, self._end_tokens = runner, model.tokenizer, model.end_tokens
        self._unfit: list[Job] = []
        self.scheduler = Scheduler(*runner.new_pages(), runner.pace, max_queue, self._unfit.append)
        self.stopped: str | None = None  # why it runs no more jobs
        self.watchers: list[Callable[[Timing], None]] = []
        self._changed = threading.Condition()  # guards the scheduler
        self._ahead: Launched | None = None
        self._check_at = 0.0  # when to look next for jobs that were cancelled or abandoned
        self._thread: threading.Thread | None = None
        _workers.add(self)

    def add(self, *jobs: Job, queue_freely: bool = False) -> None:
        release_team()  # the caller's, from loading the model
        with self._changed:
            if self.stopped:
                raise UnavailableError(self.stopped)
            self.scheduler.add(*jobs, queue_freely=queue_freely)
            for job in jobs:
                job.alert, job.watchers = self._alerted, self.watchers
            self._changed.notify()
            if not self._thread:
                self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)
                self._thread.start()

    def stats(self) -> Stats:
        with self._changed:
            scheduler, pages = self.scheduler, self.scheduler.pages
            decoding = sum(run.decoding for run in scheduler.running.values())
            jobs = len(scheduler.running), decoding, len(scheduler.waiting)
            return Stats(*jobs, pages.total, pages.free, pages.available - pages.free, **vars(scheduler.counts))

    def audit(self) -> None:
        with self._changed:
            self.scheduler.audit()

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """The jobs in here are shown to no watcher, and leave neither counts nor prefixes."""
        watchers, counts, self.watchers = self.watchers, copy.copy(self.scheduler.counts), []
        try:
            yield
        finally:
            with self._changed:
                self.watchers, self.scheduler.counts = watchers, counts
                self.scheduler.prefixes.forget()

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
            entries, transfers = self.scheduler.pages.take_news(), self.scheduler.prefixes.take_transfers()
        if not self._arrange(entries, transfers, turn):
            return True
        behind, self._ahead = self._ahead, None
        if isinstance(turn, Decode):
            with self._failing(turn.jobs):
                self._ahead = self._runner.decode(turn)
            if not self._runner.runs_ahead:
                behind, self._ahead = self._ahead, None
        elif isinstance(turn, Evict):  # before any of its jobs can end, and leave its pages to a prefix
            with self._failing(turn.jobs):
                counts = self._runner.evict(turn)
                with self._changed:
                    self.scheduler.evicted(turn, counts)
        if behind:
            self._record(behind)
        if isinstance(turn, Prefill):  # after it, since a job that was preempted reads its latest token too
            self._prefill(turn)
        return True

    def _arrange(self, entries: list[Entries], transfers: list[Transfer], turn: Turn | None) -> bool:
        """Bring the pool up to date. Returns whether the turn can go ahead. After any failure no prefix is trusted."""
        assigned, done = not entries, 0
        if entries:
            with self._failing([*self._in_rows({entry[1] for entry in entries}), *(turn.jobs if turn else ())]):
                self._runner.assign(entries)
                assigned = True
        for transfer in transfers if assigned else ():
            with self._failing([] if transfer.keeps else self._in_rows({transfer.row})):
                self._runner.transfer(transfer)
                done += 1
        if done < len(transfers):
            with self._changed:
                self.scheduler.prefixes.forget()
        return assigned

    def _in_rows(self, rows: set[int]) -> list[Job]:
        with self._changed:
            return [job for job, run in self.scheduler.running.items() if run.holding.row in rows]

    def _prefill(self, turn: Prefill) -> None:
        (job,) = turn.jobs
        if job.future.done():
            self._drop(job)  # at once, or it would go on to decode from a row that was never filled
            return
        with self._failing(turn.jobs):
            self.scheduler.counts.tokens_read += self._runner.prefill(turn)
            if turn.last and job.max_length == len(job.prompt):
                self._drop(job)
                job.finish()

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
                    with self._changed:
                        self.scheduler.prefixes.forget(job)
                    self._drop(job, GenerationError("the model's logits are not finite"))
                    continue
                job.record(token, self._tokenizer.bytes_of(token.id), token.id in self._end_tokens)
                self.scheduler.counts.tokens_written += 1
                if job.finish_reason:
                    self._drop(job)  # first, so that whoever sees the result finds its room free
                    job.finish()

    @contextlib.contextmanager
    def _failing(self, jobs: Sequence[Job]) -> Iterator[None]:
        """An exception fails these jobs and no others, unless it has broken the device."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):  # no fault in the code, so no traceback
                cause = "the device is out of memory"
                if log.hasHandlers():  # a command has no log, and prints its own line
                    log.warning("a generation step failed: %s", str(error).partition("\n")[0] or cause)
            else:
                cause = "the log has the cause"
                log.exception("a generation step failed")
            self._runner.check()
            for job in jobs:
                self._drop(job, GenerationError(f"generation failed with {type(error).__name__}; {cause}"))

    def _drop(self, job: Job, error: Exception | None = None) -> None:
        job.alert = ignore  # or the job would keep the worker and its model in memory
        with self._changed:
            self.scheduler.remove(job, keep=error is None)
        if error:
            job.fail(error)
