"""Carrying places in a sentence over to its translation, along the translator's attention."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from heedful.model.translation.placeholders import LETTER, compile_pattern

Span = tuple[int, int]
Weights = NDArray[np.float64]
Align = Callable[[str, str], tuple[list[str], list[str], Weights]]  # source tokens, target tokens, [target, source]

FORBIDDEN = 1000.0  # outweighs any attention, yet leaves a way out when every placement is forbidden

_WORD = compile_pattern(rf"(?i:\b(?:[cdjlmnst]|qu)['’](?=\w)) | {LETTER}++(?:['’.,\-]{LETTER}++)*+ | \S")


def words_of(text: str, whole: Iterable[Span] = ()) -> list[Span]:
    """The words and signs of `text`; l'eau is two. Each span in `whole` is a word of its own."""
    edges = pairwise([0, *chain.from_iterable(whole), len(text)])
    return [word.span() for start, stop in edges for word in _WORD.finditer(text, start, stop)]


def word_attention(align: Align, source: str, target: str, words: Sequence[Span]) -> Weights:
    """[target word, source character]; each row sums to at most 1."""
    source_tokens, target_tokens, weights = align(source, target)
    characters = _spread(source_tokens, source, list(pairwise(range(len(source) + 1))))
    weights = _spread(target_tokens, target, words).T @ weights @ characters
    weights *= weights / np.maximum(weights.sum(0), 1e-9)  # a character that every word attends to says little
    shares: Weights = weights / np.maximum(weights.sum(1, keepdims=True), 0.1)
    return 0.9 * shares + 0.1 * diagonal(source, words)  # which settles ties


def diagonal(source: str, target: Sequence[Span]) -> Weights:
    """[target word, source character]: each word attends to the place as far through the source as it is itself."""
    weights = np.zeros((len(target), len(source)))
    for row, (start, stop) in enumerate(target):
        weights[row, (start + stop) * len(source) // (2 * target[-1][1])] = 1
    return weights


def _spread(tokens: Sequence[str], text: str, spans: Sequence[Span]) -> Weights:
    """[token, span]: the share of each token that lies in each span of `text`. A special token lies nowhere."""
    characters = np.zeros((len(tokens), len(text) + 1))
    cursor = len(text)
    for row, token in reversed(list(enumerate(map(str.strip, tokens)))):  # backwards, since a prefix may come first
        start = text.rfind(token, max(0, cursor - len(token) - 8), cursor) if token else -1
        if start >= 0:
            cursor = start
            characters[row, start + 1 : start + len(token) + 1] = 1 / len(token)
    before = characters.cumsum(1)
    starts, stops = np.array(spans).T
    shares: Weights = before[:, stops] - before[:, starts]
    return shares


def divide(affinity: Weights, filled: Sequence[bool], barred: NDArray[np.bool_]) -> list[int]:
    """Divide T words into S runs, in order, with the greatest total affinity. Returns the S - 1 gaps between runs.

    affinity: [T, S], how well each word fits each run.
    filled: [S], the runs that should get a word.
    barred: [S - 1, T + 1], the gaps that each division should avoid. Gap t lies before word t.
    """
    words, runs = affinity.shape
    before = np.vstack([np.zeros(runs), affinity.cumsum(0)])  # [gap, run]
    length = np.arange(words + 1) - np.arange(words + 1)[:, None]  # [first gap, last gap]
    best = np.where(np.arange(words + 1) == 0, 0, -np.inf)  # for the runs so far, by the gap where they end
    starts = []
    for run in range(runs):
        totals = (best - before[:, run])[:, None] + before[:, run] - FORBIDDEN * (filled[run] & (length == 0))
        totals[length < 0] = -np.inf
        starts.append(totals.argmax(0))
        best = totals.max(0) - FORBIDDEN * (barred[run] if run < runs - 1 else 0)
    gaps = [words]
    for start in reversed(starts[1:]):
        gaps.append(int(start[gaps[-1]]))
    return gaps[:0:-1]
