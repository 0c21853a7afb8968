"""A converted model beside its base: how fast each decodes long prompts from a pool of the same size."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from heedful.bench.engine import SAMPLING, passages, warm_engine
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.serve.engine.engine import Engine
from heedful.serve.engine.job import BUFFER, Job
from heedful.serve.engine.options import Options

TIMED = 192  # steps: three rounds of eviction, and fewer than an unread stream takes before it pauses
NEW = 2 * BUFFER + 8  # tokens that each request asks for, so that none ends while it is timed
QUIET = {"cpu": 20.0, "cuda": 0.3}  # seconds without progress which show that the pool is full


@dataclass(frozen=True)
class Decoding:
    streams: int
    rate: float  # tokens/s of all of them
    held: float  # GiB of the pool, for each


def decoding(engine: Engine, prompts: Sequence[list[int]], cache_gib: float) -> Decoding:
    """Let in as many prompts as fit, and then time their decoding.

    A stream that nobody reads soon pauses, so the first waits for the last, and all are timed at the same length.
    """
    options = Options.parse(SAMPLING | {"max_new_tokens": NEW})
    jobs = [engine.start(engine.prepare(prompt, options, streamed=True)) for prompt in prompts]
    try:
        _await_pause(engine, jobs)
        streams = [job for job in jobs if job.paused]
        if not streams:
            raise InputError("--cache-gib: not even one prompt fits")
        for job in set(jobs) - set(streams):
            job.cancel()
        for job in streams:
            job.take()
        first, start = _written_after(engine, streams[0], BUFFER + 16), time.perf_counter()
        last, took = _written_after(engine, streams[0], BUFFER + 16 + TIMED), time.perf_counter() - start
        stats = engine.stats
        return Decoding(stats.decoding, (last - first) / took, cache_gib * stats.cache_usage / stats.decoding)
    finally:
        for job in jobs:
            job.cancel()


def _await_pause(engine: Engine, jobs: Sequence[Job]) -> None:
    before, moved_at = engine.stats, time.perf_counter()
    while not all(job.paused or job.future.done() for job in jobs):
        time.sleep(0.05)
        if (now := engine.stats) != before:
            before, moved_at = now, time.perf_counter()
        elif time.perf_counter() - moved_at > QUIET[engine.model.device.type] and any(job.paused for job in jobs):
            return


def _written_after(engine: Engine, job: Job, count: int) -> int:
    """The tokens of all streams, once this one has `count`."""
    while len(job.output) < count:
        if job.future.done():
            job.result()
        time.sleep(0.002)
    return engine.stats.tokens_written


def report(models: dict[str, LanguageModel], texts: Sequence[str], length: int, cache_gib: float, most: int) -> None:
    """For the original and then the converted model, each with up to `most` streams that end at `length`."""
    books = [next(iter(models.values())).encode(text[: 40 * length]) for text in texts]
    prompts, rates = passages(books, length - NEW, most), []
    print(f"{'model':12}{'streams':>9}{'MiB each':>10}{'step, ms':>10}{'tokens/s':>10}")
    for name, model in models.items():
        with warm_engine(model, length, cache_gib) as engine:
            found = decoding(engine, prompts, cache_gib)
        step = 1000 * found.streams / found.rate
        print(f"{name:12}{found.streams:9}{1024 * found.held:10.1f}{step:10.2f}{found.rate:10.0f}", flush=True)
        rates.append(found.rate)
    print(f"{rates[1] / rates[0]:.2f} times as fast")
