"""Choosing a token from a row of logits, on the host."""

import random
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from heedful.serve.engine.options import Options
from heedful.serve.engine.results import Token

LOWEST_LOGPROB = -9999.0  # JSON has no infinity

Scores = NDArray[np.float64]
Ids = NDArray[np.intp]


class Sampler:
    """One sequence's choices. It has a generator of its own, so that neighbours can't change them."""

    def __init__(self, options: Options, prompt: Sequence[int], seed: int | None) -> None:
        self._options = options
        self._random = random.Random(seed)
        self._seen = set(prompt) if options.repetition_penalty != 1 else set()
        self._written: Counter[int] = Counter()

    def choose(self, logits: NDArray[np.floating]) -> Token:
        """The next token, for logits [vocabulary]."""
        scores = logits.astype(np.float64)
        if not np.isfinite(peak := scores.max()):
            raise FloatingPointError("the model's logits are not finite")
        logprobs = np.maximum(scores - peak - np.log(np.exp(scores - peak).sum()), LOWEST_LOGPROB)
        with np.errstate(over="ignore"):  # extreme options may push a score to infinity
            self._penalise(scores)
            chosen = self._draw(scores) if self._options.samples else int(scores.argmax())
        self._seen.add(chosen)
        self._written[chosen] += 1
        top = _largest(logprobs, self._options.top_n_tokens).tolist() if self._options.top_n_tokens else []
        return Token(chosen, float(logprobs[chosen]), [(token, float(logprobs[token])) for token in top])

    def _penalise(self, scores: Scores) -> None:
        if (penalty := self._options.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.intp)
            scores[seen] = np.nan_to_num(np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty))
        if penalty := self._options.frequency_penalty:
            scores[np.fromiter(self._written, np.intp)] -= penalty * np.fromiter(self._written.values(), np.float64)

    def _draw(self, scores: Scores) -> int:
        """Temperature, then top-k, top-p and typical-p, each on what the one before left."""
        options = self._options
        ids = _largest(scores, options.top_k) if options.top_k else np.arange(len(scores))
        weights = np.exp((scores[ids] - scores.max()) / options.temperature)
        if options.top_p < 1:
            kept = _leading(np.argsort(-weights), weights, options.top_p)
            ids, weights = ids[kept], weights[kept]
        if options.typical_p < 1:
            p = weights / weights.sum()
            surprise = -np.log(np.maximum(p, np.finfo(p.dtype).tiny))
            kept = _leading(np.argsort(abs(surprise - (p * surprise).sum())), weights, options.typical_p)
            ids, weights = ids[kept], weights[kept]
        totals = weights.cumsum()
        return int(ids[totals.searchsorted((1 - self._random.random()) * totals[-1])])


def _largest(scores: Scores, count: int) -> Ids:
    """The places of the `count` largest scores, the largest first."""
    places = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
    return places[np.argsort(-scores[places])]


def _leading(order: Ids, weights: Scores, share: float) -> Ids:
    """The shortest start of `order` that holds `share` of the weight."""
    totals = weights[order].cumsum()
    return order[: totals.searchsorted(share * totals[-1]) + 1]
