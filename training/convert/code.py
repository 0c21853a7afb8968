"""Source code that every user has: Python's standard library, under the Python Software Foundation License."""

import os
import sysconfig
import zlib
from pathlib import Path

import numpy as np

from heedful.model.text.tokenizer import Tokenizer
from heedful.training.lm.parallel import map_ahead
from heedful.training.lm.tokens import THREADS, Tokens, separator

LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
HELD_OUT = 8  # one module in so many


def source_files(held_out: bool) -> list[Path]:
    """A package is on one side as a whole."""
    root, found = Path(sysconfig.get_path("stdlib")), []
    for folder, inside, names in os.walk(root):
        inside[:] = [name for name in inside if name not in LEFT_OUT]
        found += [Path(folder, name) for name in names if name.endswith(".py")]
    sides = {path: zlib.crc32(path.relative_to(root).parts[0].encode()) % HELD_OUT == 0 for path in found}
    return sorted(path for path in found if sides[path] == held_out)


def source_tokens(tokenizer: Tokenizer, held_out: bool, most: int) -> Tokens:
    """Whole files in a row, from all over the library, until there are `most` tokens."""
    files, end = source_files(held_out), [separator(tokenizer)]
    texts = (files[number].read_text("utf-8", "replace") for number in np.random.default_rng(0).permutation(len(files)))
    tokens: list[int] = []
    for part in map_ahead(tokenizer.encode, texts, THREADS):
        tokens += part + end
        if len(tokens) >= most:
            break
    return np.array(tokens, np.int64)
