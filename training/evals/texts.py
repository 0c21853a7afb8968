"""Held-out text, tokenized once for all the models that share a tokenizer."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from heedful.model.text.tokenizer import Tokenizer


class Texts:
    def __init__(self, documents: Sequence[str]) -> None:
        self.documents = documents
        self._known: dict[tuple[bytes, str], Tensor] = {}

    def encode(self, tokenizer: Tokenizer, texts: Sequence[str] | None = None) -> list[Tensor]:
        """The tokens of each document, or of each of `texts`."""

        def encode(text: str) -> Tensor:
            if (key := (tokenizer.file, text)) not in self._known:
                self._known[key] = torch.from_numpy(np.array(tokenizer.encode(text), np.int64))
            return self._known[key]

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(encode, self.documents if texts is None else texts))


def continuing(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of text that follows other text. Some tokenizers put a space before text that stands alone."""
    return tokenizer.encode(f"a{text}")[len(tokenizer.encode("a")) :]
