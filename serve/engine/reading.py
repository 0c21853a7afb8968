"""Reading several streamed jobs at once, in an event loop."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence

from heedful.serve.engine.job import Job
from heedful.serve.engine.results import Generation, Token


async def read_batches(
    jobs: Sequence[Job], patience: float, pause: Callable[[], float]
) -> AsyncGenerator[list[tuple[int, Token | Generation]], None]:
    """All that has come since the last batch, by the job's index, or nothing after `patience` seconds.

    A job's result follows its tokens, and holds the last one. A batch costs far more than a token in it, so a busy
    server can ask for `pause` seconds between batches. Leaving early, or a job's failure, cancels them all.
    """
    news, loop, asleep, going = asyncio.Event(), asyncio.get_running_loop(), False, dict(enumerate(jobs))

    def wake() -> None:
        nonlocal asleep
        if asleep:
            asleep = False
            try:
                loop.call_soon_threadsafe(news.set)
            except RuntimeError:  # the reader's loop has been closed
                for job in jobs:
                    job.cancel()

    with contextlib.ExitStack() as listening:
        for job in jobs:
            listening.enter_context(job.listening(wake))
        while going:
            news.clear()
            asleep = True
            if not any(job.has_news for job in going.values()):
                try:
                    async with asyncio.timeout(patience):
                        await news.wait()
                except TimeoutError:
                    yield []
                continue
            asleep = False
            ended = {index: job.future for index, job in going.items() if job.future.done()}
            batch: list[tuple[int, Token | Generation]] = [(n, it) for n, job in going.items() for it in job.take()]
            batch += [(index, future.result()) for index, future in ended.items() if not future.exception()]
            if batch:
                yield batch
            for index in ended:
                going.pop(index).result()  # a failure is raised after the tokens that came before it
            if going:
                await asyncio.sleep(pause())
