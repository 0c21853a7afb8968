"""From a corpus's tokens to windows."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from heedful.training.lm.presets import Repeats
from heedful.training.lm.tokens import Tokens

SCAN = 2**24  # tokens that are searched at once
PERIODS = 1, 96  # tokens in a passage that loops
SWAPPED = 0.25  # of the tokens of a sibling, or of a string in a loop


def draw(tokens: Tokens, count: int, length: int, rng: np.random.Generator) -> Tokens:
    """[count, length] runs of tokens from random places."""
    starts = rng.integers(len(tokens) - length + 1, size=count)
    return np.asarray(sliding_window_view(tokens, length)[starts], np.int64)


def plant_repeats(
    windows: Tokens, tokens: Tokens, ordinary: Tokens, repeats: Repeats, progress: float, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """In half of the windows, write strings twice, so that some tokens can be copied from further back.

    A string is a few tokens from elsewhere in the corpus, with anything from none to all of them swapped for random
    `ordinary` ones. `progress` is the share of the steps that are done.

    Returns which tokens to learn from. A loop's own are left out, so that it teaches a model to leave a loop,
    where it would otherwise teach it to write one.
    """
    length, size, scored = windows.shape[1], repeats.length, np.ones(windows.shape, bool)
    most = int(length * repeats.share(progress) / size)
    if not most:
        return scored
    half = rng.integers(2)
    for row, window in enumerate(windows):
        if row % 2 == half:
            loops = progress >= repeats.switch and repeats.loops > 0 and rng.random() < repeats.loops
            count = math.ceil(most * (1 - rng.random())) if loops else most
        elif repeats.sparse:
            loops, count = False, round(most ** rng.random())
        else:
            continue
        noise = ordinary[rng.integers(len(ordinary), size=(count, size))]
        is_noise = rng.random((count, size)) < rng.random((count, 1))
        places = rng.permutation(length // size)[: 2 * count]
        strings = np.where(is_noise, noise, draw(tokens, count, size, rng))
        if loops:
            window[:], scored[row] = _loop(tokens, length, rng), False
            strings = _swap(strings, rng.choice(window, strings.shape), rng)  # so one token can't tell them from it
        if repeats.siblings:
            like = _swap(strings[rng.integers(count, size=count)], noise, rng)
            strings = np.where(rng.random((count, 1)) < repeats.siblings, like, strings)
        if repeats.far:
            places.sort()
            places[0] *= rng.integers(2)  # half of the time, a string opens the window
            rng.shuffle(places[count:])
        slots = places.reshape(2, count, 1) * size + np.arange(size)
        window[slots], scored[row, slots] = strings, True
    return scored


def _loop(tokens: Tokens, length: int, rng: np.random.Generator) -> Tokens:
    """One short passage, over and over."""
    period = min(len(tokens), round(2 ** rng.uniform(*np.log2(PERIODS))))
    return np.tile(draw(tokens, 1, period, rng)[0], -(-length // period))[:length]


def _swap(strings: Tokens, others: Tokens, rng: np.random.Generator) -> Tokens:
    return np.where(rng.random(strings.shape) < SWAPPED, others, strings)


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
