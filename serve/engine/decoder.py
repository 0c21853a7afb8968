"""A decode step from tokens to tokens: the model, then sampling. On a GPU it is one CUDA graph.

The sampled tokens stay on the device and feed the next step, so the host needs to send only rows and positions.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from heedful.kernels import inputs
from heedful.model.devices import upload
from heedful.model.lm import LanguageModel
from heedful.model.paged.decoding import decode
from heedful.model.paged.pool import Pool
from heedful.serve.engine.graphs import Graph
from heedful.serve.engine.job import Job
from heedful.serve.engine.results import Attended, Token
from heedful.serve.engine.sampling import Level, Sampler, level_of, noise_key
from heedful.serve.engine.turns import Decode

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)  # batch sizes with a graph; others are padded


@dataclass(frozen=True)
class Launched:
    """A step's results on their way to the host."""

    jobs: list[Job]
    chosen: Tensor  # as from `Sampler.choose`
    gazes: dict[Job, list[Tensor]]  # weights and positions
    arrived: torch.cuda.Event | None

    def tokens(self) -> list[Token | None]:
        """Wait for them. None stands for logits that were not finite."""
        if self.arrived:
            self.arrived.synchronize()
        tokens: list[Token | None] = []
        for place, (job, (chosen, logprob)) in enumerate(zip(self.jobs, self.chosen[:, 0].tolist(), strict=False)):
            count = job.options.top_n_tokens
            top = [(int(other), p) for other, p in self.chosen[place, 1 : 1 + count].tolist()] if count else []
            gaze = Attended(self.gazes[job][1].tolist(), self.gazes[job][0].tolist()) if job in self.gazes else None
            tokens.append(Token(int(chosen), logprob, top, gaze) if math.isfinite(logprob) else None)
        return tokens


class Decoder:
    def __init__(self, model: LanguageModel, pool: Pool) -> None:
        self._model, self._pool, self._device, rows = model, pool, pool.device, pool.table.shape[1]
        self._sampler = Sampler(rows, len(model.tokenizer), model.end_tokens, self._device)
        self._tokens = torch.zeros(rows, dtype=torch.int64, device=self._device)  # by row, the next to be fed
        self._levels = [Level.GREEDY] * rows
        self._graphs: dict[tuple[int, Level], Graph] = {}
        if self._device.type == "cuda" and inputs.backend(self._device) == "triton":
            self._capture()

    def begin(self, row: int, job: Job) -> None:
        """Make a row ready to decode. All but the last of the job's tokens are in its cache."""
        self._tokens[row].fill_((job.output or job.prompt)[-1])
        self._sampler.begin(row, job.options, job.prompt, job.output)
        self._levels[row] = level_of(job.options)

    def launch(self, turn: Decode) -> Launched:
        size, level = len(turn.jobs), max(map(self._levels.__getitem__, turn.rows))
        bucket = next(bucket for bucket in BUCKETS if bucket >= size) if self._graphs else size
        watched = [job.options.attention for job in turn.jobs]
        keys = [noise_key(job.seed, position) for job, position in zip(turn.jobs, turn.positions, strict=True)]
        early = [job.launched <= job.options.min_tokens for job in turn.jobs]
        batch = np.zeros((5, bucket), np.int64)
        batch[:, :size] = turn.rows, turn.positions, watched, keys, early
        chosen = self._graphs[bucket, level](batch) if self._graphs else self._step(upload(batch, self._device), level)
        gazes = {
            job: [part.to("cpu", non_blocking=True) for part in self._pool.gaze(row, at).topk(min(count, at + 1))]
            for job, row, at, count in zip(turn.jobs, turn.rows, turn.positions, watched, strict=True)
            if count
        }
        chosen = chosen.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        return Launched(turn.jobs, chosen, gazes, arrived)

    def _step(self, batch: Tensor, level: Level) -> Tensor:
        rows, positions, watched, keys, early = batch
        logits = decode(self._model, self._pool, self._tokens.index_select(0, rows), rows, positions, watched)
        ids, chosen = self._sampler.choose(logits, rows, keys, early, level)
        self._tokens.index_copy_(0, rows, ids)
        return chosen

    def _capture(self) -> None:
        """Every row of these batches is padding, so warming up and capturing touch only the null page."""
        memory = torch.cuda.graph_pool_handle()
        buckets = [bucket for bucket in BUCKETS if bucket < len(self._tokens)]
        for bucket in reversed(buckets):  # the largest first, so that the others reuse its memory
            given = torch.zeros(5, bucket, dtype=torch.int64, device=self._device)
            for level in Level.GREEDY, Level.DRAW, Level.EVERYTHING:  # between them, they run every kernel
                self._step(given, level)
            for level in reversed(Level):
                self._graphs[bucket, level] = Graph(functools.partial(self._step, level=level), given, memory)
