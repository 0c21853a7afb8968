"""A language model's loss on held-out text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from heedful.model.lm import LanguageModel

BATCH_TOKENS = 16384


@dataclass(frozen=True)
class Score:
    tokens: int
    loss: float  # nats per token
    bits_per_byte: float


def inputs_for(model: LanguageModel, windows: Tensor) -> Tensor:
    """What the model reads in order to predict every token of windows [batch, length]: BOS, then all but the last."""
    return pad(windows[:, :-1], (1, 0), value=model.tokenizer.bos)


def window_loss(model: LanguageModel, windows: Tensor, memory: list[Tensor] | None = None) -> Tensor:
    logits = model.logits(model.features(inputs_for(model, windows), memory=memory))
    return cross_entropy(logits.flatten(0, 1).float(), windows.flatten())


def cut(model: LanguageModel, documents: Sequence[str], length: int) -> list[Tensor]:
    """Every token once, in consecutive windows. None spans two documents, so each document's last is shorter."""
    return [window for text in documents for window in torch.tensor(model.tokenizer.encode(text)).split(length)]


@torch.no_grad()
def score(model: LanguageModel, windows: Sequence[Tensor]) -> Score:
    nats, tokens = 0.0, torch.cat(list(windows))
    for length in {len(window) for window in windows}:
        alike = torch.stack([window for window in windows if len(window) == length])
        for batch in alike.split(max(1, BATCH_TOKENS // length)):
            nats += window_loss(model, batch.to(model.device)).item() * batch.numel()
    size = sum(len(model.tokenizer.bytes_of(token)) for token in tokens.tolist())
    return Score(len(tokens), nats / len(tokens), nats / math.log(2) / size)


@torch.no_grad()
def share_alive(model: LanguageModel, windows: Sequence[Tensor], max_context: int) -> list[float]:
    """By layer, the share of keys within the eviction bound at the end of the longest windows."""
    length, sizes = max(map(len, windows)), []
    for window in (window for window in windows if len(window) == length):
        cache = model.new_cache(max(max_context, length))
        model.features(inputs_for(model, window[None].to(model.device)), cache)
        cache.evict()
        sizes.append([layer.size / length for layer in cache.layers])
    return torch.tensor(sizes).mean(0).tolist()
