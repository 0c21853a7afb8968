"""Carrying places in a sentence over to its translation, along the translator's attention."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]
Weights = NDArray[np.float64]

FORBIDDEN = 1000.0  # outweighs any attention, yet leaves a way out when every placement is forbidden


def diagonal(source: str, target: Sequence[Span]) -> Weights:
    """[target word, source character]: each word attends to the place as far through the source as it is itself."""
    weights = np.zeros((len(target), len(source)))
    for row, (start, stop) in enumerate(target):
        weights[row, (start + stop) * len(source) // (2 * target[-1][1])] = 1
    return weights


def spread(tokens: Sequence[str], text: str, spans: Sequence[Span]) -> Weights:
    """[token, span]: the share of each token that lies in each span of `text`. A special token lies nowhere."""
    characters = np.zeros((len(tokens), len(text) + 1))
    cursor = 0
    for row, token in enumerate(map(str.strip, tokens)):
        start = text.find(token, cursor, cursor + len(token) + 8) if token else -1
        if start >= 0:
            cursor = start + len(token)
            characters[row, start + 1 : cursor + 1] = 1 / len(token)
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
