"""Choosing tokens for a batch, on the device.

A draw is the argmax of the scores plus Gumbel noise, and the noise is a hash of the seed, the position and the token.
So no generator is shared, a preempted job draws the same again, and rounding changes a choice only in a near tie.
"""

import math
from collections.abc import Collection, Sequence
from enum import IntEnum
from hashlib import blake2b
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from heedful.kernels import inputs
from heedful.kernels.sampling import plain
from heedful.kernels.sampling.plain import Penalties, Settings
from heedful.model.devices import upload
from heedful.serve.engine.options import MAX_TOP_TOKENS, Options

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
EXTREME = 1e30  # options are clamped to this and its inverse, to stay finite in float32
GREEDY = Options()


class Level(IntEnum):
    """How much of the sampler a batch needs. What a row has not asked for leaves its scores exactly as they are."""

    GREEDY = 0
    DRAW = 1  # temperature and noise
    PENALISE = 2  # penalties, biases, min_tokens and min-p
    FILTER = 3  # top-k and top-p
    EVERYTHING = 4  # typical-p, and the likeliest tokens


def level_of(options: Options) -> Level:
    if options.top_n_tokens or (options.samples and options.typical_p < 1):
        return Level.EVERYTHING
    if options.samples and (options.top_k or options.top_p < 1):
        return Level.FILTER
    if options.penalises or options.logit_bias or options.min_tokens or (options.samples and options.min_p):
        return Level.PENALISE
    return Level.DRAW if options.samples else Level.GREEDY


def noise_key(seed: int | None, position: int) -> int:
    """An odd 64-bit number. The top bits of its product with a token's random salt are that token's noise."""
    return int.from_bytes(blake2b(b"%d %d" % (seed or 0, position), digest_size=8).digest(), signed=True) | 1


def likeliest(logprobs: Tensor, count: int, tokens: int) -> tuple[Tensor, Tensor]:
    """The top `count` of each row of logprobs [rows, vocabulary], among the first `tokens`: values and ids."""
    values, ids = logprobs[:, :tokens].topk(min(count, tokens))
    return values.clamp(min=LOWEST_LOGPROB), ids


class Sampler:
    """The settings and the penalised tokens of every row. It chooses among `tokens` ids; any others are padding."""

    def __init__(self, rows: int, tokens: int, end_tokens: Collection[int], device: torch.device) -> None:
        self._tokens, self._steps = tokens, _steps_for(device)
        self._settings = torch.ones(rows, len(Settings._fields), dtype=torch.float32, device=device)
        self._written = self._settings.new_zeros(rows, tokens)
        self._biases = torch.zeros_like(self._written)
        self._biased: set[int] = set()  # rows
        self._salts = upload(np.random.PCG64(0).random_raw(tokens).view(np.int64), device)
        self._is_end = upload(np.isin(np.arange(tokens), [*end_tokens]).astype(np.int8), device)

    def begin(self, row: int, options: Options, prompt: Sequence[int], output: Sequence[int]) -> None:
        shaping, tokens, device = options if options.samples else GREEDY, self._tokens, self._settings.device
        filters = (
            min(shaping.top_k or EXTREME, EXTREME),
            *(p if p < 1 else 2 for p in (shaping.top_p, shaping.typical_p)),
        )
        positive = np.clip([options.repetition_penalty, shaping.temperature, *filters], 1 / EXTREME, EXTREME)
        floor = math.log(shaping.min_p) if shaping.min_p else -math.inf
        others = floor, options.frequency_penalty, options.presence_penalty, options.samples
        self._settings[row] = upload(np.array([*positive, *others], np.float32), device)
        if options.penalises:
            written = np.bincount(np.array(output, np.int64), minlength=tokens).astype(np.float32)
            written[(seen := np.unique(prompt))[seen < tokens]] += 0.5
            self._written[row] = upload(written, device)
        if options.logit_bias or row in self._biased:
            biases = np.zeros(tokens, np.float32)
            biases[[*options.logit_bias]] = [*options.logit_bias.values()]
            self._biases[row] = upload(biases, device)
            (self._biased.add if options.logit_bias else self._biased.discard)(row)

    def choose(self, logits: Tensor, rows: Tensor, keys: Tensor, early: Tensor, level: Level) -> tuple[Tensor, Tensor]:
        """For logits [batch, vocabulary]: the ids, and pairs of id and log probability, [batch, pairs, 2].

        The first pair is the choice. At the highest level the likeliest tokens follow it. `early` rows may not end.
        """
        logprobs, scores = logits.log_softmax(1), logits[:, : self._tokens]
        ids = self._draw(scores, rows, keys, early, level) if level else scores.argmax(1)
        shown = ids[:, None]
        if level >= Level.PENALISE:
            self._written.view(-1).index_add_(0, rows * self._tokens + ids, logits.new_ones(len(ids)))
        if level == Level.EVERYTHING:
            shown = torch.cat([shown, likeliest(logits, MAX_TOP_TOKENS, self._tokens)[1]], 1)
        return ids, torch.stack([shown.float(), logprobs.gather(1, shown).clamp(min=LOWEST_LOGPROB)], 2)

    def _draw(self, logits: Tensor, rows: Tensor, keys: Tensor, early: Tensor, level: Level) -> Tensor:
        """Biases, penalties and temperature, then top-k, top-p, min-p and typical-p, each on what the last left."""
        steps, settings = self._steps, Settings(*self._settings.index_select(0, rows).T[..., None])
        penalties = Penalties(rows, self._biases, self._written, early, self._is_end)
        scores = steps.shape(logits, settings, penalties if level >= Level.PENALISE else None)
        if level >= Level.FILTER:
            scores = steps.keep_leading(scores, scores, settings.top_p, settings.top_k)
        if level == Level.EVERYTHING:
            logprobs = scores.masked_fill_(scores < settings.floor, -torch.inf).log_softmax(1)
            entropy = torch.special.entr(logprobs.exp()).sum(1, keepdim=True)
            scores = steps.keep_leading(scores, logprobs + entropy, settings.typical_p)
        ids: Tensor = steps.draw(scores, settings, self._salts, keys)
        return ids


def _steps_for(device: torch.device) -> ModuleType:
    if inputs.backend(device) == "pytorch":
        return plain
    from heedful.kernels.sampling import fused

    return fused
