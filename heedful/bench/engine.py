"""The engine without HTTP: rates of prefill and decoding, and what eviction buys."""

import contextlib
import gc
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import mean

import torch

from heedful.bench.figures import longest_gap
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.serve.engine.engine import Engine
from heedful.serve.engine.job import Job
from heedful.serve.engine.options import Options

K = 1024
NEW = 8 * K  # tokens that each request asks for, so that none ends while it is timed
SAMPLING = {"temperature": 0.8, "seed": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Rates:
    streams: int
    prefill: float  # tokens/s, while the streams that have started decode in between
    decode: float  # tokens/s of all streams together

    @property
    def step(self) -> float:
        return 1000 * self.streams / self.decode


def rates(engine: Engine, prompts: Sequence[list[int]], seconds: float, *, all_fit: bool = True) -> Rates:
    """Start every prompt. Once all decode, or else as many as fit, count the tokens written in `seconds`."""
    before, start = engine.stats, time.perf_counter()
    jobs = [engine.submit(prompt, max_new_tokens=NEW, **SAMPLING) for prompt in prompts]
    read, read_at = before.tokens_read, start
    while not all(job.output for job in jobs):
        now = engine.stats
        if failed := next((job for job in jobs if job.future.done()), None):
            failed.result()
            raise InputError("a request ended before the last one began: give the pool more memory")
        if now.tokens_read != read:
            read, read_at = now.tokens_read, time.perf_counter()
        elif not all_fit and now.decoding and time.perf_counter() - read_at > 0.3:
            break
        time.sleep(0.002)
    prefill = (engine.stats.tokens_read - before.tokens_read) / (time.perf_counter() - start)
    return _decode_rates(engine, jobs, prefill, seconds)


def _decode_rates(engine: Engine, jobs: Sequence[Job], prefill: float, seconds: float) -> Rates:
    time.sleep(seconds / 5)
    first, start = engine.stats, time.perf_counter()
    time.sleep(seconds)
    last, took = engine.stats, time.perf_counter() - start
    for job in jobs:
        job.cancel()
    while engine.busy:
        time.sleep(0.002)
    return Rates(last.decoding, prefill, (last.tokens_written - first.tokens_written) / took)


def beside_a_stream(engine: Engine, prompt: list[int]) -> tuple[float, int, Rates]:
    """While `prompt` prefills, a stream's longest wait in ms and the fewest free pages; then its rates, alone."""
    options, times, free = Options.parse(SAMPLING | {"max_new_tokens": NEW}), [], engine.stats.pages
    long, stream = engine.prepare(prompt, options), engine.start(engine.prepare(prompt[:16], options, streamed=True))
    for count, _ in enumerate(stream.read()):
        if count == 20:
            engine.start(long)
        if count >= 20:
            times.append(time.perf_counter())
            free = min(free, engine.stats.free_pages)
        if long.output:
            break
    else:
        raise InputError("the stream ended before the long prompt had been read")
    gap = longest_gap(times)
    return gap, free, _decode_rates(engine, [long], len(prompt) / (times[-1] - times[0]), 0.5)


def report_eviction(model: LanguageModel, texts: Sequence[str]) -> None:
    """What a GPU gains from a model whose keys die."""
    books = [model.encode(text) for text in texts]
    with warm_engine(model, 128 * K + NEW, 2) as engine:
        for length in 16 * K, 128 * K:
            results = engine.generate(passages(books, length, len(books)), max_new_tokens=1)
            print(f"cache held at {length}: {mean(result.cache_kept for result in results):.1%}", flush=True)
        on = rates(engine, passages(books, 64 * K, 40), 1, all_fit=False)
    with warm_engine(model, 128 * K + NEW, 2, evict=False) as engine:
        off = rates(engine, passages(books, 64 * K, 40), 0.5, all_fit=False)
    print(
        f"decode at 64K in 2 GiB: {on.decode:.0f} tokens/s from {on.streams} streams; with eviction off "
        f"{off.decode:.0f} from {off.streams}: {on.decode / off.decode:.2f}×",
        flush=True,
    )
    prompt = [token for book in books for token in book][: K * K]
    with warm_engine(model, len(prompt) + 16, 2) as engine:
        torch.cuda.reset_peak_memory_stats(model.device)
        start = time.perf_counter()
        kept = engine.generate([prompt], max_new_tokens=16, **SAMPLING)[0].cache_kept
        print(
            f"a prompt of {len(prompt)} tokens in 2 GiB: {time.perf_counter() - start:.1f} s, {kept:.1%} held, "
            f"{torch.cuda.max_memory_allocated(model.device) / 2**30:.2f} GiB at the peak",
            flush=True,
        )


def report_rates(
    models: dict[str, LanguageModel], texts: Sequence[str], lengths: Sequence[int], seconds: float
) -> None:
    print(f"{'model':24}{'prompt':>8}{'batch':>7}{'prefill tokens/s':>18}{'decode tokens/s':>17}")
    for name, model in models.items():
        books = [model.encode(text) for text in texts]
        runs = [(name, True, length, batch) for length in lengths for batch in (1, 8)]
        if min(model.eviction_bounds(max(lengths))) < torch.inf:
            runs.append((f"{name}, eviction off", False, max(lengths), 1))
        for label, evict, length, batch in runs:
            with warm_engine(model, length + NEW, None if model.device.type == "cpu" else 4, evict=evict) as engine:
                found = rates(engine, passages(books, length, batch), seconds)
            print(f"{label:24}{length:8}{batch:7}{found.prefill:18.0f}{found.decode:17.0f}", flush=True)


def passages(books: Sequence[list[int]], length: int, count: int) -> list[list[int]]:
    """Different stretches of the books in turn, each after the book's first token, its BOS."""
    long = [book for book in books if len(book) >= length]
    if not long:
        raise InputError(f"--text: no book has {length} tokens; bring a longer one")
    chosen = [(long[n % len(long)], (n + 1) / (count + 1)) for n in range(count)]
    return [[book[0], *book[1 + int((len(book) - length) * share) :][: length - 1]] for book, share in chosen]


@contextlib.contextmanager
def warm_engine(model: LanguageModel, max_context: int, cache_gib: float | None, **options: bool) -> Iterator[Engine]:
    """With the garbage collector set up as in `heedful serve`. Unless asked, it reuses nothing, as prompts repeat."""
    gc.collect()  # an earlier model's memory would count towards this one's peak
    with Engine(model, max_context=max_context, cache_gib=cache_gib, **{"reuse": False} | options) as engine:
        engine.warm_up()
        gc.freeze()
        try:
            yield engine
        finally:
            gc.unfreeze()
