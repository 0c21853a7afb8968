"""Choosing tokens for a batch, on the device.

A draw is the argmax of the scores plus Gumbel noise, and the noise is a hash of the seed, the position and the token.
So no generator is shared, a preempted job draws the same again, and rounding changes a choice only in a near tie.
"""

from collections.abc import Sequence
from enum import IntEnum
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from heedful.model.devices import upload
from heedful.serve.engine.options import MAX_TOP_TOKENS, Options

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
EXTREME = 1e30  # options are clamped to this and its inverse, to stay finite in float32


class Level(IntEnum):
    """How much of the sampler a batch needs. What a row has not asked for leaves its scores exactly as they are."""

    GREEDY = 0
    DRAW = 1  # temperature and noise
    PENALISE = 2
    FILTER = 3  # top-k and top-p
    EVERYTHING = 4  # typical-p, and the likeliest tokens


def level_of(options: Options) -> Level:
    if options.top_n_tokens or (options.samples and options.typical_p < 1):
        return Level.EVERYTHING
    if options.samples and (options.top_k or options.top_p < 1):
        return Level.FILTER
    return Level.PENALISE if options.penalises else Level.DRAW if options.samples else Level.GREEDY


def noise_key(seed: int | None, position: int) -> int:
    """An odd 64-bit number. The top bits of its product with a token's random salt are that token's noise."""
    return int.from_bytes(blake2b(b"%d %d" % (seed or 0, position), digest_size=8).digest(), signed=True) | 1


class Sampler:
    """The settings and the penalised tokens of every row."""

    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self._settings = torch.ones(rows, 7, dtype=torch.float32, device=device)
        self._written = self._settings.new_zeros(rows, vocab_size)  # how often; and a half for being in the prompt
        self._salts = upload(np.random.PCG64(0).random_raw(vocab_size).view(np.int64), device)
        self._ranks = torch.arange(vocab_size, device=device)

    def begin(self, row: int, options: Options, prompt: Sequence[int], output: Sequence[int]) -> None:
        shaping = options if options.samples else Options()
        filters = (
            min(shaping.top_k or EXTREME, EXTREME),
            *(p if p < 1 else 2 for p in (shaping.top_p, shaping.typical_p)),
        )
        positive = np.clip([options.repetition_penalty, shaping.temperature, *filters], 1 / EXTREME, EXTREME)
        settings = np.array([*positive, options.frequency_penalty, options.samples], np.float32)
        self._settings[row] = upload(settings, self._settings.device)
        if options.penalises:
            written = np.bincount(np.array(output, np.int64), minlength=len(self._ranks)).astype(np.float32)
            written[np.unique(prompt)] += 0.5
            self._written[row] = upload(written, self._settings.device)

    def choose(self, logits: Tensor, rows: Tensor, keys: Tensor, level: Level) -> tuple[Tensor, Tensor]:
        """For logits [batch, vocabulary]: the ids, and pairs of id and log probability, [batch, pairs, 2].

        The first pair is the choice. At the highest level the likeliest tokens follow it.
        """
        logprobs = logits.log_softmax(1)
        ids = (self._perturbed(logits, rows, keys, level) if level else logits).argmax(1)
        shown = ids[:, None]
        if level >= Level.PENALISE:
            self._written.view(-1).index_add_(0, rows * len(self._ranks) + ids, logits.new_ones(len(ids)))
        if level == Level.EVERYTHING:
            shown = torch.cat([shown, logits.topk(min(MAX_TOP_TOKENS, len(self._ranks))).indices], 1)
        return ids, torch.stack([shown.float(), logprobs.gather(1, shown).clamp(min=LOWEST_LOGPROB)], 2)

    def _perturbed(self, scores: Tensor, rows: Tensor, keys: Tensor, level: Level) -> Tensor:
        """Penalties and temperature, then top-k, top-p and typical-p, each on what the one before left."""
        repetition, temperature, top_k, top_p, typical_p, frequency, noisy = self._settings[rows].T[..., None]
        if level >= Level.PENALISE:
            written = self._written.index_select(0, rows)
            scores = torch.where(written > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
            scores = scores.addcmul(written.floor(), frequency, value=-1)
        scores = (scores - scores.amax(1, keepdim=True)) / temperature
        if level >= Level.FILTER:
            scores = self._leading(scores, -scores, top_p, top_k)
        if level == Level.EVERYTHING:
            logprobs = scores.log_softmax(1)
            entropy = torch.special.entr(logprobs.exp()).sum(1, keepdim=True)
            scores = self._leading(scores, (logprobs + entropy).abs(), typical_p, top_k)
        bits = (self._salts * keys[:, None]) >> 41  # 23 of them, signed
        uniform = (bits + (2**22 + 0.5)) / 2**23
        return scores.addcmul(uniform.log_().neg_().log_(), noisy, value=-1)

    def _leading(self, scores: Tensor, distance: Tensor, share: Tensor, most: Tensor) -> Tensor:
        """Keep the `most` tokens of least distance, and of those the fewest that hold `share` of their weight."""
        order = _argsort(distance)
        ordered = scores.gather(1, order).masked_fill(self._ranks >= most, -torch.inf)
        p = ordered.softmax(1)
        return scores.scatter(1, order, ordered.masked_fill(p.cumsum(1) - p >= share, -torch.inf))


def _argsort(x: Tensor) -> Tensor:
    """NumPy's vectorised sort is ten times faster than PyTorch's on a CPU."""
    return x.argsort(1) if x.is_cuda else torch.from_numpy(np.argsort(x.numpy(), 1))
