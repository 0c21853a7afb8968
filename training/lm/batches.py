"""From a corpus's tokens to windows."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from heedful.training.lm.tokens import Tokens

SCAN = 2**24  # tokens that are searched at once


def draw(tokens: Tokens, count: int, length: int, rng: np.random.Generator) -> Tokens:
    """[count, length] runs of tokens from random places."""
    starts = rng.integers(len(tokens) - length + 1, size=count)
    return np.asarray(sliding_window_view(tokens, length)[starts], np.int64)


def plant_repeats(
    windows: Tokens, tokens: Tokens, ordinary: Tokens, share: float, size: int, rng: np.random.Generator
) -> None:
    """In half of the windows, write strings twice, so that `share` of the tokens can be copied from further back.

    A string is `size` tokens from elsewhere in the corpus, with anything from none to all of them swapped for random
    `ordinary` ones.
    """
    length = windows.shape[1]
    strings = int(length * share / size)
    if not strings:
        return
    for window in windows[rng.integers(2) :: 2]:
        noise = ordinary[rng.integers(len(ordinary), size=(strings, size))]
        is_noise = rng.random((strings, size)) < rng.random((strings, 1))
        places = rng.permutation(length // size)[: 2 * strings].reshape(2, strings, 1) * size
        window[places + np.arange(size)] = np.where(is_noise, noise, draw(tokens, strings, size, rng))


def spread(tokens: Tokens, separator: int, length: int, overlap: int, most: int) -> list[Tokens]:
    """Cut each document into windows of `overlap + length`, and take every so many, to about `most` tokens in all."""
    scans = range(0, len(tokens), SCAN)
    ends = np.concatenate([at + np.flatnonzero(tokens[at : at + SCAN] == separator) for at in scans])
    starts = np.append(0, ends[:-1] + 1)
    sizes = np.maximum(ends - starts - overlap, 0)
    before = np.append(0, np.cumsum(-(-sizes // length)))  # the windows that precede each document
    chosen = np.arange(0, before[-1], 1 + max(0, sizes.sum() - 1) // most)
    documents = before.searchsorted(chosen, side="right") - 1
    firsts = starts[documents] + (chosen - before[documents]) * length
    lasts = np.minimum(firsts + overlap + length, ends[documents])
    return [np.array(tokens[first:last], np.int64) for first, last in zip(firsts, lasts, strict=True)]
