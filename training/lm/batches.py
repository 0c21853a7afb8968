"""From documents to training windows."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from heedful.model.tokenizer import RESERVED, Tokenizer

Tokens = NDArray[np.integer]

SAMPLE = 20_000_000  # characters that a tokenizer is trained on
LINE = 2000  # characters; SentencePiece wants short lines
REPEAT = 12  # tokens in a planted string


def train_tokenizer(documents: Sequence[str], vocab_size: int) -> Tokenizer:
    """Train on evenly spaced lines, so that the same corpus gives the same tokenizer."""
    lines = [
        line[start : start + LINE]
        for document in documents
        for line in document.split("\n")
        for start in range(0, len(line), LINE)
    ]
    return Tokenizer.train(lines[:: 1 + sum(map(len, lines)) // SAMPLE], vocab_size)


def tokenize(documents: Sequence[str], tokenizer: Tokenizer) -> Tokens:
    """All documents in a row, each followed by EOS."""
    dtype = np.min_scalar_type(len(tokenizer))
    with ThreadPoolExecutor(4) as pool:  # SentencePiece uses every core, but not while Python gathers its results
        arrays = pool.map(lambda document: np.array([*tokenizer.encode(document), tokenizer.eos], dtype), documents)
        return np.concatenate(list(tqdm(arrays, "tokenizing", len(documents), unit="file", disable=None, leave=False)))


def draw(tokens: Tokens, count: int, length: int, rng: np.random.Generator) -> Tokens:
    """[count, length] runs of tokens from random places."""
    starts = rng.integers(len(tokens) - length + 1, size=(count, 1))
    return np.asarray(tokens[starts + np.arange(length)], np.int64)


def plant_repeats(windows: Tokens, tokens: Tokens, vocab_size: int, share: float, rng: np.random.Generator) -> None:
    """In half of the windows, write strings twice, so that `share` of the tokens can be copied from further back.

    A string is text from elsewhere in the corpus, with anything from none to all of its tokens made random.
    """
    length = windows.shape[1]
    strings = int(length * share / REPEAT)
    if not strings:
        return
    for window in windows[rng.integers(2) :: 2]:
        noise = rng.integers(min(RESERVED, vocab_size - 1), vocab_size, (strings, REPEAT))
        is_noise = rng.random((strings, REPEAT)) < rng.random((strings, 1))
        places = rng.permutation(length // REPEAT)[: 2 * strings].reshape(2, strings, 1) * REPEAT
        window[places + np.arange(REPEAT)] = np.where(is_noise, noise, draw(tokens, strings, REPEAT, rng))
