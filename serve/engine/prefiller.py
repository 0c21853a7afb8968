"""Reading a chunk of a prompt into the pool, and scoring it if that is asked for."""

from collections.abc import Container

import torch
from torch import Tensor

from heedful.model.decoding import packed_maps
from heedful.model.devices import upload
from heedful.model.lm import LanguageModel
from heedful.model.paged_slots import PagedSlots
from heedful.model.pool import Pool
from heedful.model.steps import Step
from heedful.serve.engine.job import Job
from heedful.serve.engine.pace import Pace
from heedful.serve.engine.sampling import LOWEST_LOGPROB, likeliest
from heedful.serve.engine.turns import Prefill

LOGITS_AT_ONCE = 2**22  # while scoring a prompt


def captured_lengths(model: LanguageModel, max_length: int) -> dict[str, int]:
    return {}


class Prefiller:
    def __init__(self, model: LanguageModel, pool: Pool, pace: Pace, skip: bool) -> None:
        self._model, self._pool, self._pace, self._skip = model, pool, pace, skip
        self._chunks: dict[Job, tuple[Tensor, Step]] = {}  # those that have passed only some layers

    def read(self, turn: Prefill) -> None:
        (job,), model = turn.jobs, self._model
        if turn.layers.start == 0:
            step = self._step(turn)
            ids = upload([job.tokens(turn.start, turn.stop)], model.device)
            self._chunks[job] = model.embed(ids, step), step
        x, step = self._chunks.pop(job)
        x = model.run_layers(x, step, turn.layers)
        if turn.layers.stop < model.config.layers:
            self._chunks[job] = x, step
        elif job.options.decoder_input_details:
            self._score(job, x[0], turn)

    def keep_only(self, running: Container[Job]) -> None:
        """Forget the half-read chunks of jobs that have left."""
        self._chunks = {job: chunk for job, chunk in self._chunks.items() if job in running}

    def _step(self, turn: Prefill) -> Step:
        model, span = self._model, (turn.start, turn.stop)
        caches = [PagedSlots(self._pool, layer, turn.row, *span) for layer in range(model.config.layers)]
        return model.new_pass(*span, caches=caches, skip=self._skip, maps=packed_maps(model, self._pool))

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
