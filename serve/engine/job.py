"""One request on its way through the engine. The worker thread writes it, and one reader waits on it."""

import asyncio
import contextlib
import functools
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, InvalidStateError

from heedful.model.tokenizer import Tokenizer
from heedful.serve.engine.detokenizer import Detokenizer
from heedful.serve.engine.options import Options
from heedful.serve.engine.results import FinishReason, Generation, Token

BUFFER = 256  # unread tokens at which a streamed job pauses


def ignore(*_: object) -> None:
    """A hook that nobody listens to."""


def _ended(reference: "weakref.ref[Job]", _: object) -> None:
    if job := reference():
        job.alert(job)
        job._on_news()


class Job:
    def __init__(self, prompt: list[int], options: Options, max_length: int, streamed: bool = False) -> None:
        self.prompt, self.options = prompt, options
        self.max_length = max_length  # of the prompt and the output together
        self.seed = None if not options.samples else secrets.randbits(53) if options.seed is None else options.seed
        self.future: Future[Generation] = Future()
        self.launched = 0  # new tokens asked of the device; the last may not have been recorded yet
        self.kept = 1.0  # the share of its tokens' entries that were still cached when it left the cache
        self.output: list[int] = []
        self.prompt_logprobs: list[float] = []
        self.finish_reason: FinishReason | None = None
        self.written_at = time.monotonic()  # when the latest token was
        self.alert: Callable[[Job], None] = ignore  # tells the worker that the reader has caught up, or gone
        self.streamed = streamed
        self._unread: deque[Token] = deque()
        self._last: Token  # it comes with the result, so that a stream's last event can hold both
        self._pieces: list[str] = []
        self._detokenizer = Detokenizer(options.stop)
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

    def record(self, token: Token, tokenizer: Tokenizer) -> None:
        """Take a new token, and set `finish_reason` if it is the last."""
        self.output.append(token.id)
        ended = token.id == tokenizer.eos and not self.options.ignore_eos
        full = len(self.prompt) + len(self.output) == self.max_length
        token.text = self._detokenizer.add(tokenizer.bytes_of(token.id), last=ended or full)
        self._pieces.append(token.text)
        self.written_at = time.monotonic()
        if self._detokenizer.stopped or ended or full:
            self.finish_reason = "stop_sequence" if self._detokenizer.stopped else "eos_token" if ended else "length"
            self._last = token
        else:
            self._unread.append(token)
            self._on_news()

    def finish(self) -> None:
        assert self.finish_reason
        text, tokens = "".join(self._pieces), [self._last] if self.streamed else [*self._unread, self._last]
        result = Generation(
            text, self.output, self.finish_reason, self.seed, self.kept, tokens, self.prompt, self.prompt_logprobs
        )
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
        with self._listening(news.set):
            while not self.future.done() or self._unread:
                yield from self._take()
                if not self.future.done():
                    news.wait()
                    news.clear()

    async def read_batches(self, patience: float, pause: Callable[[], float]) -> AsyncIterator[list[Token]]:
        """`read` for an event loop: all that has come since the last batch, or nothing after `patience` seconds.

        A batch costs far more than a token in it, so a busy server can ask for `pause` seconds between batches.
        """
        news, loop, asleep = asyncio.Event(), asyncio.get_running_loop(), False

        def wake() -> None:
            nonlocal asleep
            if asleep:
                asleep = False
                try:
                    loop.call_soon_threadsafe(news.set)
                except RuntimeError:  # the reader's loop has been closed
                    self.cancel()

        with self._listening(wake):
            while not self.future.done() or self._unread:
                if self._unread:
                    yield self._take()
                    await asyncio.sleep(pause())
                    continue
                news.clear()
                asleep = True
                if not (self.future.done() or self._unread):
                    try:
                        async with asyncio.timeout(patience):
                            await news.wait()
                    except TimeoutError:
                        yield []

    @contextlib.contextmanager
    def _listening(self, on_news: Callable[[], object]) -> Iterator[None]:
        self._on_news = on_news
        try:
            yield
        finally:
            self._on_news = ignore
            self.cancel()

    def _take(self) -> list[Token]:
        tokens = [self._unread.popleft() for _ in range(len(self._unread))]
        if len(tokens) >= BUFFER // 2:  # the job may have paused
            self.alert(self)
        return tokens
