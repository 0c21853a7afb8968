"""`heedful.Engine`: checks requests against the limits, and hands them to the worker."""

import contextlib
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self, overload

from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.serve.engine.job import Job
from heedful.serve.engine.limits import DEFAULT_NEW_TOKENS, MAX_CONTEXT
from heedful.serve.engine.options import Options
from heedful.serve.engine.results import Generation, Stats
from heedful.serve.engine.runner import Runner, cache_budget
from heedful.serve.engine.worker import Worker
from heedful.serve.errors import naming

Prompt = str | Sequence[int]

SEAM = 64  # tokens after a cut in a text that may differ from those of the whole text


class Engine:
    """Generates from a language model on a thread of its own. Any number of threads and event loops may use it.

    Args:
        max_context: the most tokens in a prompt and its output together.
        cache_gib: memory for the pool of pages. By default 4, or half of a GPU's free memory.
        max_queue: the most requests that may wait for room. By default there is no limit.
        evict: free the selective keys that no later token can attend to.
        skip: leave dead keys out of prefill.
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
    ) -> None:
        if not isinstance(model, LanguageModel):
            raise InputError(f"an Engine needs a language model from heedful.load; got {type(model).__name__}")
        if model.dtype.itemsize > 4:
            raise InputError(f"an Engine runs in float32, bfloat16 or float16; got {model.dtype}")
        if max_context < 2:
            raise InputError(f"max_context must be at least 2; got {max_context}")
        self.model, self.evict, self.max_queue = model, evict, max_queue
        runner = Runner(model, cache_budget(model, cache_gib), max_context, evict=evict, skip=skip)
        self.max_context, self._pace = runner.max_length, runner.pace
        self._limit = f"the context limit of {max_context} tokens (see --max-context)"
        if self.max_context < max_context:
            self._limit = f"the {self.max_context} tokens that fit in {runner.size} (see --cache-gib)"
        self._worker = Worker(runner, model.tokenizer, max_queue)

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

    @overload
    def generate(self, prompts: str, **options: Any) -> Generation: ...
    @overload
    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[Generation]: ...
    def generate(self, prompts: str | Iterable[Prompt], **options: Any) -> Generation | list[Generation]:
        """A result for each prompt, in order, or one result for one text. `options` are the fields of `Options`.

        A prompt is a text, which gets BOS, or token ids, which are used as given. All are checked before any runs.
        """
        if isinstance(prompts, str):
            return self.generate([prompts], **options)[0]
        parsed, jobs = Options.parse(options), []
        for number, prompt in enumerate(prompts):
            with naming(f"prompts.{number}"):
                jobs.append(self.prepare(prompt, parsed))
        with contextlib.ExitStack() as started:
            for job in jobs:
                self._worker.add(job, queue_freely=True)
                started.callback(job.cancel)
            results = []
            for number, job in enumerate(jobs):
                with naming(f"prompts.{number}"):
                    results.append(job.result())
            return results

    def submit(self, prompt: Prompt, **options: Any) -> Job:
        """Start one request. Then `job.result()` in a thread, or `await job.wait()`, gives its `Generation`."""
        return self.start(self.prepare(prompt, Options.parse(options)))

    def prepare(self, prompt: Prompt, options: Options, *, streamed: bool = False) -> Job:
        """A job that is known to fit. Tokenising a long text takes a while, so keep this off an event loop."""
        ids = self.encode(prompt, options.truncate)
        if options.truncate and len(ids) > options.truncate:
            ids = [ids[0], *ids[len(ids) - options.truncate + 1 :]]
        room = self.max_context - len(ids)
        if room < 1:
            raise InputError(f"{len(ids)} prompt tokens leave no room for a new one within {self._limit}")
        new = options.max_new_tokens or min(room, DEFAULT_NEW_TOKENS)
        if new > room:
            total = len(ids) + new
            raise InputError(f"{len(ids)} prompt tokens and max_new_tokens {new} make {total}, over {self._limit}")
        return Job(ids, options, len(ids) + new, streamed)

    def start(self, job: Job) -> Job:
        self._worker.add(job)
        return job

    def encode(self, prompt: Prompt, last: int | None = None) -> list[int]:
        """A prompt's tokens, or at least its `last` ones. A text that can't possibly fit is refused unread."""
        if not isinstance(prompt, str):
            return self._checked(prompt)
        if not prompt:
            raise InputError("the prompt is empty")
        size, longest = len(prompt), self.model.tokenizer.longest
        if last and last < self.max_context:
            return self.model.encode(prompt[-(last + SEAM) * longest :])
        if size > self.max_context * longest:
            raise InputError(f"{size} characters make at least {size // longest} tokens, over {self._limit}")
        return self.model.encode(prompt)

    def warm_up(self) -> None:
        """Run each kind of turn, so that no request waits for a kernel to compile."""
        for length in 2, self._pace.least + 2, self._pace.most + self._pace.least + 1:
            length = min(length, self.max_context - 1)
            prompt = [place % self.model.config.vocab_size for place in range(length)]
            asks = {"attention": 1, "decoder_input_details": length < 64, "ignore_eos": True}
            with contextlib.suppress(InputError):  # the pool is too small for it, so no request will get this far
                self.submit(prompt, max_new_tokens=min(2, self.max_context - length), **asks).result()

    def close(self) -> None:
        """End every request with an error, after the turn in hand."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
