"""Computes turns on the model's device, and owns the pool there."""

import contextlib
import math
from collections.abc import Container, Iterator, Mapping

import psutil
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from heedful.kernels.decode.storage import PAGE
from heedful.model.devices import upload
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.model.paged_slots import PagedSlots
from heedful.model.pool import Pool, page_bytes
from heedful.model.steps import Pass
from heedful.serve.engine.decoder import Decoder, Launched
from heedful.serve.engine.job import Job
from heedful.serve.engine.limits import MAX_RUNNING
from heedful.serve.engine.pages import Entry, Pages
from heedful.serve.engine.sampling import LOWEST_LOGPROB
from heedful.serve.engine.scheduler import Pace
from heedful.serve.engine.turns import Decode, Evict, Prefill

PACES = {  # for one head. A turn takes about 100 ms on two cores, and 3 ms on an H100
    "cpu": Pace(least=256, most=1024, area=2**25, overhead=2**20, dense=2**13),
    "cuda": Pace(least=1024, most=16384, area=2**31, overhead=7 * 2**27),
}
CPU_BUDGET = 4 * 2**30  # bytes a model, of which only what is used takes memory
LOGITS_AT_ONCE = 2**22  # while scoring a prompt


def cache_budget(model: LanguageModel, cache_gib: float | None, sharers: int = 1) -> int:
    """The bytes for this model's pool, as one of `sharers`. By default a GPU keeps half for prefill and maps."""
    free = torch.cuda.mem_get_info(model.device)[0] if model.device.type == "cuda" else None
    if cache_gib is None:
        return min(CPU_BUDGET, psutil.virtual_memory().total) if free is None else free // (2 * sharers)
    if not 0 < cache_gib * 2**30 < math.inf:
        raise InputError(f"cache_gib must be a number above 0; got {cache_gib}")
    if free is not None:
        free += torch.cuda.memory_reserved(model.device) - torch.cuda.memory_allocated(model.device)
    if cache_gib * 2**30 > (memory := psutil.virtual_memory().total if free is None else free):
        raise InputError(f"cache_gib is {cache_gib:g}, but {model.device} has only {memory / 2**30:.1f} GiB for it")
    return int(cache_gib * 2**30) // sharers


class Runner:
    def __init__(self, model: LanguageModel, budget: int, max_context: int, *, evict: bool, skip: bool) -> None:
        self._model, self._device, self._skip, layers = model, model.device, skip, model.config.layers
        self._bounds = model.eviction_bounds(max_context) if evict else [math.inf] * layers
        self._pages = min(budget // page_bytes(model) - 1, MAX_RUNNING * layers * math.ceil(max_context / PAGE))
        if self._pages < layers:
            raise InputError(
                f"cache_gib is too small: the model needs at least {(layers + 1) * page_bytes(model)} bytes"
            )
        self.size = f"{budget / 2**30:.3g} GiB of cache"
        whole = self._bounds.count(math.inf)  # layers that keep every key
        self.max_length = min(max_context, (self._pages - layers + whole) // whole * PAGE) if whole else max_context
        pace, heads = PACES[self._device.type], model.config.heads
        self.pace = Pace(pace.least, pace.most, pace.area // heads, pace.overhead // heads, pace.dense // heads)
        self.runs_ahead = self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device, priority=-1) if self.runs_ahead else None  # before maps
        self._chunks: dict[Job, tuple[Tensor, Pass]] = {}  # those that have passed only some layers
        self._is_open = False  # whether `_pool` and `_decoder` exist

    def new_pages(self) -> Pages:
        return Pages(self._pages, PAGE, MAX_RUNNING, [bound < math.inf for bound in self._bounds])

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Set up the calling thread for turns. The first time, this allocates the pool and compiles decoding."""
        with torch.inference_mode(), torch.cuda.device(self._device if self._stream else -1):
            if self._stream:
                self._stream.wait_stream(torch.cuda.default_stream())  # which may still be writing the weights
            with torch.cuda.stream(self._stream):
                if not self._is_open:
                    pool = Pool(self._model, self._pages, MAX_RUNNING, self.max_length, self._bounds)
                    self._pool, self._decoder, self._is_open = pool, Decoder(self._model, pool), True
                yield

    def assign(self, pages: Mapping[Entry, int]) -> None:
        self._pool.assign(pages)

    def prefill(self, turn: Prefill) -> int:
        """Returns how many tokens have now passed the last layer."""
        (job,), model = turn.jobs, self._model
        if turn.start == turn.layers.start == 0:
            self._pool.begin(turn.row)
        if turn.start < turn.stop:
            if turn.layers.start == 0:
                ids = upload([job.tokens(turn.start, turn.stop)], self._device)
                span = turn.start, turn.stop
                caches = [PagedSlots(self._pool, layer, turn.row, *span) for layer in range(model.config.layers)]
                step = model.new_pass(*span, caches=caches, skip=self._skip)
                self._chunks[job] = model.embed(ids), step
            x, step = self._chunks.pop(job)
            x = model.run_layers(x, step, turn.layers)
            if turn.layers.stop < model.config.layers:
                self._chunks[job] = x, step
                return 0
            if job.options.decoder_input_details:
                done = len(job.prompt_logprobs)  # after a preemption, some are known
                job.prompt_logprobs += self._score(x[0, done - turn.start :], job.prompt[done + 1 : turn.stop + 1])
        if turn.last:
            self._decoder.begin(turn.row, job)
        return turn.stop - turn.start

    def decode(self, turn: Decode) -> Launched:
        return self._decoder.launch(turn)

    def evict(self, turn: Evict) -> list[list[int]]:
        return self._pool.evict(turn.rows, turn.lengths)

    def keep_only(self, running: Container[Job]) -> None:
        """Forget the half-read chunks of jobs that have left."""
        self._chunks = {job: chunk for job, chunk in self._chunks.items() if job in running}

    def check(self) -> None:
        """Raise if the device is broken. After some CUDA errors, nothing more will run in this process."""
        if self._stream:
            self._stream.synchronize()

    def close(self) -> None:
        """Give the memory back."""
        if self._is_open:
            with contextlib.suppress(RuntimeError):
                self.check()
            self._is_open, self._chunks = False, {}
            del self._pool, self._decoder

    def _score(self, features: Tensor, targets: list[int]) -> list[float]:
        """The log probability of targets[i] after features[i], a few rows of logits at a time."""
        rows = max(LOGITS_AT_ONCE // self._model.config.vocab_size, 1)
        logprobs: list[Tensor] = []
        for first in range(0, len(targets), rows):
            wanted = upload(targets[first : first + rows], self._device)
            logits = self._model.logits(features[first : first + len(wanted)]).float()
            logprobs.append(cross_entropy(logits, wanted, reduction="none").neg().clamp(min=LOWEST_LOGPROB))
        return torch.cat(logprobs).tolist() if logprobs else []
