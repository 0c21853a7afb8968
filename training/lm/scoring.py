"""A language model's loss on held-out text.

A window is a run of tokens, each to be predicted from BOS and the ones before it. For a model without BOS, a window
begins with one more token, which is only read: the last of the window before, or the first of the document.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence

from heedful.model.devices import upload
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel

LOGITS_PER_TOKEN = 1024  # held at once, for each of `tokens_at_once`


@dataclass(frozen=True)
class Score:
    tokens: int
    loss: float  # nats per token
    bits_per_byte: float

    @classmethod
    def of(cls, model: LanguageModel, windows: Sequence[Tensor], nats: list[Tensor]) -> Self:
        """From the windows, and sums that together cover their losses."""
        total, tokens = torch.stack(nats).double().sum().item(), torch.cat([targets_of(model, w) for w in windows])
        ids, counts = (part.tolist() for part in tokens.unique(return_counts=True))
        size = sum(len(model.tokenizer.bytes_of(token)) * count for token, count in zip(ids, counts, strict=True))
        return cls(len(tokens), total / len(tokens), total / math.log(2) / size)


def tokens_at_once(model: LanguageModel) -> int:
    return 65536 if model.device.type == "cuda" else 8192


def check_window(model: LanguageModel, length: int) -> None:
    if model.max_context and length > model.max_context:
        raise InputError(f"the model reads at most {model.max_context} tokens, so a window can't have {length}")


def inputs_for(model: LanguageModel, windows: Tensor) -> Tensor:
    """What the model reads in order to predict the targets of windows [batch, length]."""
    return windows[:, :-1] if model.bos is None else pad(windows[:, :-1], (1, 0), value=model.bos)


def targets_of(model: LanguageModel, windows: Tensor) -> Tensor:
    return windows[..., 1:] if model.bos is None else windows


def windows_of(model: LanguageModel, tokens: Tensor, length: int, stride: int | None = None) -> list[Tensor]:
    """Windows of `length` targets, `stride` apart, up to the first that reaches the end. That one may be shorter."""
    targets, stride = len(targets_of(model, tokens)), stride or length
    starts = range(0, max(1, targets - length + stride), stride) if targets else ()
    return [tokens[start : start + length + len(tokens) - targets] for start in starts]


def cut(model: LanguageModel, documents: Sequence[str], length: int) -> list[Tensor]:
    """Every token once, in consecutive windows. None spans two documents, so each document's last is shorter."""
    encoded = (torch.tensor(model.tokenizer.encode(text)) for text in documents)
    return [window for tokens in encoded for window in windows_of(model, tokens, length)]


def batched(model: LanguageModel, windows: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """The windows in order, as batches [rows, length] that are padded at the end, with a mask of the real targets."""
    groups: list[list[Tensor]] = []
    longest = 0
    for window in windows:
        size = len(targets_of(model, window))
        longest = max(longest, size)
        if not groups or (len(groups[-1]) + 1) * longest > tokens_at_once(model):
            groups.append([])
            longest = size
        groups[-1].append(window)
    for group in groups:
        batch = pad_sequence(group, batch_first=True)
        real = torch.arange(batch.shape[1]) < torch.tensor([len(window) for window in group])[:, None]
        yield batch, targets_of(model, real)


def token_losses(model: LanguageModel, features: Tensor, targets: Tensor) -> Tensor:
    """Nats [batch, length], from features [batch, length, width]. Few logits are held at once."""
    rows = max(128, tokens_at_once(model) * LOGITS_PER_TOKEN // model.config.vocab_size)
    pairs = zip(features.flatten(0, 1).split(rows), targets.flatten().split(rows), strict=True)
    losses = [cross_entropy(model.logits(some).float(), wanted, reduction="none") for some, wanted in pairs]
    return torch.cat(losses).view_as(targets)


@torch.no_grad()
def score(model: LanguageModel, windows: Sequence[Tensor]) -> Score:
    nats = []
    for parts in batched(model, sorted(windows, key=len)):
        batch, real = (upload(part, model.device) for part in parts)
        losses = token_losses(model, model.features(inputs_for(model, batch)), targets_of(model, batch))
        nats.append((losses * real).sum())
    return Score.of(model, windows, nats)
