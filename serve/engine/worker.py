"""The thread that runs one model's jobs: choose a turn, compute it, record it."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

from heedful.model.tokenizer import Tokenizer
from heedful.serve.engine.admission import Admission
from heedful.serve.engine.job import Job, ignore
from heedful.serve.engine.runner import Runner
from heedful.serve.engine.scheduler import Scheduler, Turn
from heedful.serve.errors import GenerationError, UnavailableError

PATIENCE = 60.0  # seconds for which a paused stream may keep its cache

log = logging.getLogger("heedful")


class Worker:
    def __init__(self, runner: Runner, tokenizer: Tokenizer, admission: Admission) -> None:
        self._runner, self._tokenizer, self._changed = runner, tokenizer, admission.changed
        self.scheduler = Scheduler(admission, runner.chunking)
        self.stopped: str | None = None  # why it takes no more jobs
        self._looping = False
        self._thread = ThreadPoolExecutor(1, "engine")  # ends with its owner, so an idle engine needs no closing

    def add(self, job: Job, cache_bytes: int) -> None:
        with self._changed:
            if self.stopped:
                raise UnavailableError(self.stopped)
            self.scheduler.add(job, cache_bytes)
            job.alert = self._alerted
            if not self._looping:
                self._looping = True
                self._thread.submit(self._loop)

    def close(self) -> None:
        with self._changed:
            self.stopped = self.stopped or "the engine has been closed"
            self._changed.notify_all()
        self._thread.shutdown()

    def _alerted(self, job: Job) -> None:
        """A cancelled job leaves the queue at once. One that is running may be in mid-turn, so the loop drops it."""
        with self._changed:
            if job.future.done() and job in self.scheduler.waiting:
                self._drop(job)
            self._changed.notify_all()

    def _loop(self) -> None:
        try:
            while turn := self._next_turn():
                self._take(turn)
        except BaseException:
            log.exception("the engine has died")
            self.stopped = "the engine has died; the log has the cause"
        if self.stopped:
            with self._changed:
                for job in [*self.scheduler.waiting, *self.scheduler.running]:
                    self._drop(job, UnavailableError(self.stopped))

    def _next_turn(self) -> Turn | None:
        """Wait until a job can run. None once there are no jobs."""
        with self._changed:
            while not self.stopped:
                for job in [*self.scheduler.running]:
                    if job.future.done():
                        self._drop(job)
                    elif job.paused and time.monotonic() - job.written_at > PATIENCE:
                        self._drop(job, GenerationError(f"the stream was not read for {PATIENCE:g} seconds"))
                if turn := self.scheduler.next_turn():
                    return turn
                if not self.scheduler:
                    break
                self._changed.wait(PATIENCE / 10)
            self._looping = False
            return None

    def _take(self, turn: Turn) -> None:
        job = turn.job
        try:
            if token := self._runner.run(turn):
                job.record(token, self._tokenizer)
        except Exception as error:
            log.exception("a generation step failed")
            self._runner.check()
            self._drop(job, GenerationError(f"generation failed with {type(error).__name__}; the log has the cause"))
            return
        if job.finish_reason:
            self._drop(job)  # first, so that whoever sees the result finds its room free
            job.finish()

    def _drop(self, job: Job, error: Exception | None = None) -> None:
        job.alert = ignore  # or the job would keep the worker and its model in memory
        self._runner.free(job)
        with self._changed:
            self.scheduler.remove(job)
        if error:
            job.fail(error)
