"""Bits per byte, and the share of keys that are still alive at the end of a window."""

import math

import torch
from tqdm import tqdm

from heedful.model.config import Config
from heedful.model.devices import upload
from heedful.model.errors import InputError
from heedful.training.evals.reader import Reader
from heedful.training.evals.texts import Texts
from heedful.training.lm import scoring


class Loss(Config):
    window: int
    tokens: int
    loss: float  # nats per token
    bits_per_byte: float
    alive: float
    alive_by_layer: tuple[float, ...]


@torch.no_grad()
def measure(reader: Reader, texts: Texts, window: int | None = None, served_length: int = 0) -> Loss:
    """Keys are counted in the longest windows. One is alive if a text of `served_length` tokens could yet need it."""
    model, window = reader.model, window or reader.model.config.context
    scoring.check_window(model, window)
    windows = [part for tokens in texts.encode(model.tokenizer) for part in scoring.windows_of(model, tokens, window)]
    if not windows:
        raise InputError("the text has no token to score")
    longest, nats, alive = max(map(len, windows)), [], []
    full, short = ([part for part in windows if (len(part) == longest) == wanted] for wanted in (True, False))
    batches = [*scoring.batched(model, full), *scoring.batched(model, sorted(short, key=len))]
    for batch, real in tqdm(batches, "windows", disable=None, leave=False):
        cache = reader.new_cache(max(window, min(served_length, model.max_context or served_length)))
        nats.append((reader.losses(batch, cache) * upload(real, model.device)).sum())
        if batch.shape[1] == longest:
            alive.append(cache.alive() / cache.length)

    score = scoring.Score.of(model, windows, nats)
    if not math.isfinite(score.loss):
        raise InputError("the model's loss is not finite: try --dtype float32")
    by_layer = torch.cat(alive, 1).double().mean(1)
    return Loss(window=window, **vars(score), alive=by_layer.mean().item(), alive_by_layer=tuple(by_layer.tolist()))
