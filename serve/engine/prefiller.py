"""Reading a chunk of a prompt into the pool, and scoring it if that is asked for.

On a GPU a short chunk would be bound by Python's launches, so it is padded to the length of a CUDA graph.
"""

from collections.abc import Container, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heedful.kernels import inputs
from heedful.model.devices import upload
from heedful.model.lm import LanguageModel
from heedful.model.paged.decoding import packed_maps
from heedful.model.paged.pool import Pool
from heedful.model.paged.slots import PagedSlots
from heedful.model.steps import Step
from heedful.serve.engine.graphs import Graph
from heedful.serve.engine.job import Job
from heedful.serve.engine.pace import Pace
from heedful.serve.engine.sampling import LOWEST_LOGPROB, likeliest
from heedful.serve.engine.turns import Prefill

LOGITS_AT_ONCE = 2**22  # while scoring a prompt
LENGTHS = (128, 256, 512, 768, 1024, 1280, 1536, 2048)  # of chunks with a graph
GRAPH_WORK = 2**40  # tokens × parameters, past which a graph would hold up the streams
GRAPH_PAST = 8192  # cached tokens, likewise


def captured_lengths(model: LanguageModel) -> dict[str, int]:
    """For a `Pace`. Selective and dilution take the length of the cache from the host, so their graphs start at 0."""
    if not (model.device.type == "cuda" and inputs.backend(model.device) == "triton"):
        return {}
    size = sum(weight.numel() for weight in model.blocks.parameters())
    longest = max((length for length in LENGTHS if length * size <= GRAPH_WORK), default=0)
    return {"captured": longest, "captured_after": GRAPH_PAST * (set(model.config.operators) == {"softmax"})}


class Prefiller:
    def __init__(self, model: LanguageModel, pool: Pool, pace: Pace, skip: bool) -> None:
        self._model, self._pool, self._pace, self._skip = model, pool, pace, skip
        self._chunks: dict[Job, tuple[Tensor, Step]] = {}  # those that have passed only some layers
        self._graphs: dict[int, Graph] = {}
        if pace.captured:
            self._capture()

    def read(self, turn: Prefill) -> None:
        (job,), model = turn.jobs, self._model
        if self._pace.is_captured(turn.start, turn.stop):
            length = min(length for length in self._graphs if length >= turn.stop - turn.start)
            x = self._graphs[length](_given(turn, length))
        else:
            x, step = self._chunks.pop(job) if turn.layers.start else self._open(turn)
            x = model.run_layers(x, step, turn.layers)
            if turn.layers.stop < model.config.layers:
                self._chunks[job] = x, step
                return
        if job.options.decoder_input_details:
            self._score(job, x.flatten(0, -2), turn)

    def keep_only(self, running: Container[Job]) -> None:
        """Forget the half-read chunks of jobs that have left."""
        self._chunks = {job: chunk for job, chunk in self._chunks.items() if job in running}

    def _open(self, turn: Prefill) -> tuple[Tensor, Step]:
        """The first layer's input, and the step that computes the chunk."""
        model, span, layers = self._model, (turn.start, turn.stop), range(self._model.config.layers)
        given = upload(_given(turn, turn.stop - turn.start), model.device)
        if inputs.backend(model.device) == "triton":
            return self._open_fused(given, [self._pool.size(layer, turn.row, turn.start) for layer in layers])
        caches = [PagedSlots(self._pool, layer, turn.row, *span) for layer in layers]
        step = model.new_pass(*span, caches=caches, skip=self._skip, maps=packed_maps(model, self._pool))
        return model.embed(given[None, 3:], step), step

    def _open_fused(self, given: Tensor, pasts: Sequence[int]) -> tuple[Tensor, Step]:
        from heedful.model.paged.fused_prefill import FusedPrefill

        step = FusedPrefill(self._pool, given[:3], len(given) - 3, pasts, self._skip)
        return self._model.embed(given[3:], step), step

    def _capture(self) -> None:
        """These chunks are one token in row 0, so warming up and capturing touch only the null page."""
        model, memory = self._model, torch.cuda.graph_pool_handle()

        def read(given: Tensor) -> Tensor:
            return model.run_layers(*self._open_fused(given, [0] * model.config.layers))

        for length in reversed([length for length in LENGTHS if length <= self._pace.captured]):
            read(given := upload([0, 0, 1, *[0] * length], model.device))
            self._graphs[length] = Graph(read, given, memory)

    def _score(self, job: Job, features: Tensor, turn: Prefill) -> None:
        """Add the log probability of the prompt token after each of the chunk's, a few rows of logits at a time."""
        model, done, count = self._model, len(job.prompt_logprobs), job.options.top_n_tokens
        features, targets = features[done - turn.start :], job.prompt[done + 1 : turn.stop + 1]  # after a preemption
        if not targets:
            return
        rows, parts = max(LOGITS_AT_ONCE // model.config.vocab_size, 1), []
        for some, wanted in zip(
            features[: len(targets)].split(rows), upload(targets, model.device).split(rows), strict=True
        ):
            logprobs = model.logits(some).float().log_softmax(1)
            chosen = logprobs.gather(1, wanted[:, None])[:, 0].clamp(min=LOWEST_LOGPROB)
            parts.append((chosen, *likeliest(logprobs, count, len(model.tokenizer))))
        chosen, values, ids = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
        if chosen.isnan().any():
            raise FloatingPointError("the model's logits are not finite")
        if count:
            job.prompt_top += [list(zip(*top, strict=True)) for top in zip(ids.tolist(), values.tolist(), strict=True)]
        job.prompt_logprobs += chosen.tolist()


def _given(turn: Prefill, length: int) -> NDArray[np.int64]:
    """The row, the first position and the count of tokens, then the tokens, padded to `length`."""
    tokens, given = np.frombuffer(turn.jobs[0].key(turn.stop), np.int32)[turn.start :], np.zeros(3 + length, np.int64)
    given[:3], given[3 : 3 + len(tokens)] = (turn.row, turn.start, len(tokens)), tokens
    return given
