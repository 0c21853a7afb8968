"""`heedful.Engine`: checks requests against the limits, and hands them to the worker."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, overload

from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.model.text.tokenizer import SEAM
from heedful.serve.engine.budget import GIB, cache_budgets, context_limit
from heedful.serve.engine.job import Job
from heedful.serve.engine.limits import DEFAULT_NEW_TOKENS, MAX_CONTEXT
from heedful.serve.engine.options import Options
from heedful.serve.engine.results import Generation, Stats, Timing
from heedful.serve.engine.runner import Runner
from heedful.serve.engine.sampling import noise_key
from heedful.serve.engine.worker import Worker
from heedful.serve.errors import naming

Prompt = str | Sequence[int]


class Engine:
    """Generates from a language model on a thread of its own. Any number of threads and event loops may use it.

    Args:
        max_context: the most tokens in a prompt and its output together. A model's own limit applies too.
        cache_gib: memory for the pool of pages. By default about 4, or half of a GPU's free memory.
        max_queue: the most requests that may wait for room. By default there is no limit.
        evict: free the selective keys that no later token can attend to.
        skip: leave dead keys out of prefill.
        reuse: keep the cache of earlier prompts while there is room, and skip what a new one shares with them.
    """

    def __init__(
        self,
        model: LanguageModel,
        *,
        max_context: int = MAX_CONTEXT,
        cache_gib: float | None = None,
        max_queue: int | None = None,
        evict: bool = True,
        skip: bool = True,
        reuse: bool = True,
    ) -> None:
        if not isinstance(model, LanguageModel):
            raise InputError(f"an Engine needs a language model from heedful.load; got {type(model).__name__}")
        if model.dtype.itemsize > 4:
            raise InputError(f"an Engine runs in float32, bfloat16 or float16; got {model.dtype}")
        if max_context < 2:
            raise InputError(f"max_context must be at least 2; got {max_context}")
        self.model, self.evict, self.max_queue = model, evict, max_queue
        context, (gib,) = context_limit(model, max_context), cache_budgets([model], cache_gib, max_context)
        runner = Runner(model, int(gib * GIB), context, evict=evict, skip=skip, reuse=reuse)
        self.max_context, self.max_running, self._pace = runner.max_length, runner.rows, runner.pace
        self._limit = f"the context limit of {max_context} tokens (see --max-context)"
        if context == model.max_context:
            self._limit = f"the model's context limit of {context} tokens"
        if self.max_context < context:
            self._limit = f"the {self.max_context} tokens that fit in {runner.size} (see --cache-gib)"
        self._worker = Worker(runner, model, max_queue)

    @property
    def busy(self) -> bool:
        """Whether any request is running or waiting."""
        return bool(self._worker.scheduler)

    @property
    def running(self) -> int:
        """Requests that have been let in."""
        return len(self._worker.scheduler.running)

    @property
    def stats(self) -> Stats:
        return self._worker.stats()

    @property
    def alive(self) -> bool:
        return not self._worker.stopped

    def watch(self, watcher: Callable[[Timing], None]) -> None:
        """Have `watcher` told of each request that ends. It is called on any thread, the engine's too, so be quick."""
        self._worker.watchers.append(watcher)

    def audit(self) -> None:
        """Raise unless every page is free, held by a running request, or kept for reuse."""
        self._worker.audit()

    @overload
    def generate(self, prompts: str, **options: Any) -> Generation: ...
    @overload
    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[Generation]: ...
    def generate(self, prompts: str | Iterable[Prompt], **options: Any) -> Generation | list[Generation]:
        """A result for each prompt, in order, or one result for one text. `options` are the fields of `Options`.

        A prompt is a text, which gets the model's BOS, or token ids, used as given. All are checked before any runs.
        """
        if isinstance(prompts, str):
            return self.generate([prompts], **options)[0]
        parsed, jobs = Options.parse(options), []
        for number, prompt in enumerate(prompts):
            with naming(f"prompts.{number}"):
                jobs.append(self.prepare(prompt, parsed))
        with contextlib.ExitStack() as started:
            self._worker.add(*jobs, queue_freely=True)
            for job in jobs:
                started.callback(job.cancel)
            results = []
            for number, job in enumerate(jobs):
                with naming(f"prompts.{number}"):
                    results.append(job.result())
            return results

    def submit(self, prompt: Prompt, **options: Any) -> Job:
        """Start one request. Then `job.result()` in a thread, or `await job.wait()`, gives its `Generation`."""
        return self.start(self.prepare(prompt, Options.parse(options)))

    def prepare(self, prompt: Prompt, options: Options, *, streamed: bool = False, fill: bool = False) -> Job:
        """A job that is known to fit. Tokenising a long text takes a while, so keep this off an event loop.

        With `fill`, a job that doesn't say how many tokens it wants may use all the room that there is.
        """
        self._check(options)
        if not (ids := self.encode(prompt, options.truncate)):
            raise InputError("the prompt has no tokens")
        if options.truncate and len(ids) > options.truncate:
            start = ids[:1] if ids[0] == self.model.bos else []
            ids = start + ids[len(ids) - options.truncate + len(start) :]
        room, new = self.max_context - len(ids), options.max_new_tokens
        if room < 1 and new != 0:
            raise InputError(f"{len(ids)} prompt tokens leave no room for a new one within {self._limit}")
        if new is None:
            new = room if fill else min(room, max(DEFAULT_NEW_TOKENS, options.min_tokens))
        if new > room:
            total = len(ids) + new
            raise InputError(f"{len(ids)} prompt tokens and max_new_tokens {new} make {total}, over {self._limit}")
        if options.min_tokens > new:
            raise InputError(f"min_tokens is {options.min_tokens}, but there can be at most {new} new tokens")
        return Job(ids, options, len(ids) + new, streamed)

    def samples(self, job: Job, count: int) -> list[Job]:
        """`job` and more like it, each with its own seed. Started together they share a prefill; only `job` scores."""
        changes = [
            {"seed": None if job.seed is None else noise_key(job.seed, -number) % 2**53, "decoder_input_details": False}
            for number in range(1, count)
        ]
        return [
            job,
            *(Job(job.prompt, job.options.model_copy(update=it), job.max_length, job.streamed) for it in changes),
        ]

    def start(self, job: Job, *others: Job) -> Job:
        """Start all of one caller's jobs, or none if the queue is full. Returns the first."""
        self._worker.add(job, *others)
        return job

    def encode(self, prompt: Prompt, last: int | None = None) -> list[int]:
        """A prompt's tokens, or at least its `last` ones."""
        if not isinstance(prompt, str):
            return self._checked(prompt)
        if not prompt:
            raise InputError("the prompt is empty")
        if last and last < self.max_context:
            return self.model.encode(prompt[-(last + SEAM) * self.model.tokenizer.longest :])
        self.refuse_overlong(prompt)
        return self.model.encode(prompt)

    def refuse_overlong(self, text: str) -> None:
        """Refuse a text that is far too long, by its beginning alone."""
        if (least := self.model.tokenizer.fewest_tokens(text, self.max_context)) > self.max_context:
            raise InputError(f"{len(text)} characters make at least {least} tokens, over {self._limit}")

    def warm_up(self) -> None:
        """Run each kind of turn, so that no request waits for a kernel to compile. It leaves no trace."""
        most = self._pace.most + self._pace.least + 1
        with self._worker.unrecorded():
            for length, watched in (2, 1), (self._pace.least + 2, 0), (most, 0), (self._pace.least + 2, 0):
                length = min(length, self.max_context - 1)
                prompt = [place % self.model.config.vocab_size for place in range(length)]
                asks = {"attention": watched, "decoder_input_details": length < 64, "ignore_eos": True}
                with contextlib.suppress(InputError):  # the pool is too small for it, so no request will get this far
                    self.submit(prompt, max_new_tokens=min(2, self.max_context - length), **asks).result()

    def close(self) -> None:
        """End every request with an error, after the turn in hand."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, options: Options) -> None:
        tokenizer = self.model.tokenizer
        if options.logit_bias and max(options.logit_bias) >= len(tokenizer):
            raise InputError(f"logit_bias: token ids must lie between 0 and {len(tokenizer) - 1}")
        if options.stop and not tokenizer.reads_text:
            raise InputError("stop: the model has no tokenizer; give one with --tokenizer")

    def _checked(self, prompt: Sequence[int]) -> list[int]:
        try:
            if isinstance(prompt, bytes | bytearray):
                raise TypeError
            ids = [operator.index(token) for token in prompt]
        except TypeError:
            raise InputError("a prompt must be a text or a list of token ids") from None
        if not ids:
            raise InputError("the prompt is empty")
        if min(ids) < 0 or max(ids) >= self.model.config.vocab_size:
            raise InputError(f"token ids must lie between 0 and {self.model.config.vocab_size - 1}")
        return ids
