"""One request on its way through the engine. The worker thread writes it, and one reader waits on it."""

import asyncio
import contextlib
import functools
import secrets
import threading
import time
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError

from heedful.serve.engine.detokenizer import Detokenizer
from heedful.serve.engine.options import Options
from heedful.serve.engine.results import FinishReason, Generation, Outcome, Timing, Token, Top

BUFFER = 256  # unread tokens at which a streamed job pauses
TOKEN_BYTES = 4  # in a key


def ignore(*_: object) -> None:
    """A hook that nobody listens to."""


def _ended(reference: "weakref.ref[Job]", _: object) -> None:
    if job := reference():
        job.alert(job)
        job._on_news()
        for watcher in job.watchers:
            watcher(job._timing())


class Job:
    def __init__(self, prompt: list[int], options: Options, max_length: int, streamed: bool = False) -> None:
        self.prompt, self.options, self.streamed = prompt, options, streamed
        self.max_length = max_length  # of the prompt and the output together
        self.seed = None if not options.samples else secrets.randbits(53) if options.seed is None else options.seed
        self.future: Future[Generation] = Future()
        self.launched = 0  # new tokens asked of the device; the last may not have been recorded yet
        self.kept = 1.0  # the share of its tokens' entries that were still cached when it left the cache
        self.reused: int | None = None  # prompt tokens that it was spared, once it has begun
        self.output: list[int] = []
        self.prompt_logprobs: list[float] = []
        self.prompt_top: list[Top] = []
        self.finish_reason: FinishReason | None = None
        self.arrived_at = self.written_at = time.monotonic()  # the latest token
        self.admitted_at: float | None = None
        self.alert: Callable[[Job], None] = ignore  # tells the worker that the reader has caught up, or gone
        self.watchers: Sequence[Callable[[Timing], None]] = ()
        self._key = array("i", prompt).tobytes()
        self._waits = array("d")  # before each token
        self._unread: deque[Token] = deque()
        self._last: list[Token] = []  # it comes with the result, so that a stream's last event can hold both
        self._pieces: list[str] = []
        self._detokenizer = Detokenizer(options.stop, options.keep_stop)
        self._on_news: Callable[[], object] = ignore
        self.future.add_done_callback(functools.partial(_ended, weakref.ref(self)))  # no cycle keeps a prompt alive

    # The worker's side.

    @property
    def paused(self) -> bool:
        return self.streamed and len(self._unread) >= BUFFER

    def tokens(self, start: int, stop: int) -> list[int]:
        """A stretch of the prompt and the output together."""
        offset = len(self.prompt)
        return self.prompt[start:stop] + self.output[max(start - offset, 0) : max(stop - offset, 0)]

    def key(self, length: int) -> bytes:
        """The first `length` tokens, in a form that is quick to compare."""
        return self._key[: length * TOKEN_BYTES] + array("i", self.tokens(len(self.prompt), length)).tobytes()

    def begins_with(self, key: bytes) -> bool:
        return self._key.startswith(key)

    def record(self, token: Token, spelling: bytes, is_end: bool) -> None:
        """Take a new token, and set `finish_reason` if it is the last."""
        self.output.append(token.id)
        ended, count = is_end and not self.options.ignore_eos, len(self.output)
        last = ended or len(self.prompt) + count == self.max_length
        token.text = self._detokenizer.add(
            b"" if ended else spelling, last=last, may_stop=count >= self.options.min_tokens
        )
        self._pieces.append(token.text)
        before, self.written_at = self.written_at, time.monotonic()
        self._waits.append(self.written_at - before)
        if self._detokenizer.stopped or last:
            self.finish_reason = "stop_sequence" if self._detokenizer.stopped else "eos_token" if ended else "length"
            self._last = [token]
        else:
            self._unread.append(token)
            self._on_news()

    def finish(self) -> None:
        text, tokens = "".join(self._pieces), self._last if self.streamed else [*self._unread, *self._last]
        of_prompt = self.prompt, self.prompt_logprobs, self.prompt_top, self.reused or 0
        result = Generation(text, self.output, self.finish_reason or "length", self.seed, self.kept, tokens, *of_prompt)
        with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
            self.future.set_result(result)

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)

    # The reader's side. A reader that gives up, by an interrupt or a cancelled task, cancels the job.

    def cancel(self) -> None:
        """Stop within a turn and free the cache. It does nothing to a job that has ended."""
        self.future.cancel()

    def result(self) -> Generation:
        """Wait for the end, in a plain thread."""
        try:
            return self.future.result()
        finally:
            self.cancel()

    async def wait(self) -> Generation:
        """Wait for the end, in an event loop."""
        return await asyncio.wrap_future(self.future)

    def read(self) -> Iterator[Token]:
        """A streamed job's tokens as they come. The last one comes with the result instead."""
        news = threading.Event()
        with self.listening(news.set):
            while not self.future.done() or self._unread:
                yield from self.take()
                if not self.future.done():
                    news.wait()
                    news.clear()

    @contextlib.contextmanager
    def listening(self, on_news: Callable[[], object]) -> Iterator[None]:
        self._on_news = on_news
        try:
            yield
        finally:
            self._on_news = ignore
            self.cancel()

    @property
    def has_news(self) -> bool:
        return bool(self._unread) or self.future.done()

    def take(self) -> list[Token]:
        tokens = [self._unread.popleft() for _ in range(len(self._unread))]
        if len(tokens) >= BUFFER // 2:  # the job may have paused
            self.alert(self)
        return tokens

    def _timing(self) -> Timing:
        ending: Outcome = "length" if self.finish_reason in (None, "length") else "stop"
        outcome: Outcome = "abort" if self.future.cancelled() else "error" if self.future.exception() else ending
        total, waits = time.monotonic() - self.arrived_at, self._waits[:]
        queued = total if self.admitted_at is None else self.admitted_at - self.arrived_at
        first, gaps = waits[0] if waits else None, waits[1:]
        prefill = (total if first is None else first) - queued
        return Timing(outcome, len(self.prompt), len(waits), queued, prefill, sum(gaps), first, total, gaps)
