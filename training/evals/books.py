"""Does distant text help or hurt? Each token of a book is scored with its whole prefix, and with a rolling window."""

import math
import sys

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from heedful.model.config import Config
from heedful.model.errors import InputError
from heedful.training.evals.intervals import mean_margin
from heedful.training.evals.reader import Reader
from heedful.training.evals.texts import Texts
from heedful.training.lm import scoring

STRETCHES = 32  # at most, along the longest book

Losses = NDArray[np.float64]  # [2, tokens]: nats with the whole prefix, and with the rolling window


class Stretch(Config):
    """The positions from `start` to `stop`, in the books that reach them. Losses are nats per token."""

    start: int
    stop: int
    books: int
    tokens: int
    whole: float
    rolling: float
    harm: float  # whole - rolling: below zero, distant text helps
    margin: float | None  # of the harm's 95% interval, over books


class Books(Config):
    window: int
    lengths: tuple[int, ...]  # the tokens scored in each book
    stretches: tuple[Stretch, ...]


@torch.no_grad()
def measure(reader: Reader, texts: Texts, window: int | None = None, max_length: int | None = None) -> Books:
    """Each document is a book of its own, read up to `max_length` tokens or the model's limit."""
    model, books = reader.model, texts.encode(reader.model.tokenizer)
    longest = min(max(map(len, books)), max_length or sys.maxsize)
    if model.max_context and longest > model.max_context:
        print(f"the model reads at most {model.max_context} tokens, so each book ends there", file=sys.stderr)
        longest = model.max_context
    if window is None:  # a model that can't go past its training length is compared with a quarter of it
        window = model.config.context // (4 if model.max_context == model.config.context else 1)
    scoring.check_window(model, window)
    openings = [first for book in books for first in scoring.windows_of(model, book, longest)[:1]]
    if not openings:
        raise InputError("the text has no token to score")
    losses = [_read(reader, book, window) for book in tqdm(openings, "books", disable=None, leave=False)]
    on_host = [book.double().cpu().numpy() for book in losses]

    lengths = tuple(book.shape[1] for book in on_host)
    width = window * math.ceil(max(lengths) / window / STRETCHES)
    stretches = [_stretch(on_host, start, min(start + width, max(lengths))) for start in range(0, max(lengths), width)]
    return Books(window=window, lengths=lengths, stretches=tuple(stretches))


def _read(reader: Reader, book: Tensor, window: int) -> Tensor:
    """`Losses` on the device. Windows move on by half their length, and the tokens that are new in one are scored."""
    whole, stride = reader.losses(book[None])[0], max(1, window // 2)
    _, *later = scoring.windows_of(reader.model, book, window, stride)  # the first window is the whole prefix
    rolling = [
        reader.losses(batch)[:, window - stride :].flatten() for batch, _ in scoring.batched(reader.model, later)
    ]
    return torch.stack([whole, torch.cat([whole[:window], *rolling])[: len(whole)]])


def _stretch(books: list[Losses], start: int, stop: int) -> Stretch:
    parts = [book[:, start:stop] for book in books if book.shape[1] > start]
    sizes, means = [part.shape[1] for part in parts], np.array([part.mean(1) for part in parts])
    whole, rolling = np.average(means, 0, sizes).tolist()
    if not math.isfinite(whole + rolling):
        raise InputError(f"the model's loss is not finite by position {stop}: try --dtype float32")
    return Stretch(
        start=start,
        stop=stop,
        books=len(parts),
        tokens=sum(sizes),
        whole=whole,
        rolling=rolling,
        harm=whole - rolling,
        margin=mean_margin(means[:, 0] - means[:, 1], sizes),
    )
