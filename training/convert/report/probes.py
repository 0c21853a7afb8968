"""Held-out windows of several kinds, on which a converted model is set against its original."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.training.convert.code import source_tokens
from heedful.training.convert.conversations import NewEngine, Thread, weave, write_threads
from heedful.training.convert.mix import opened
from heedful.training.evals.texts import Texts, continuing
from heedful.training.lm.tokens import Tokens, separator

THREADS = 128  # that the chat windows are woven from
PASSAGE, CUE = 128, 16  # tokens that are copied, and those of them that only say which passage it is


class Probe(NamedTuple):
    ids: Tensor  # [rows, length]
    scored: Tensor  # [rows, length]: the tokens whose prediction counts


def build(model: LanguageModel, new_engine: NewEngine, texts: Texts, length: int, count: int) -> dict[str, Probe]:
    """Up to `count` windows of text, and half as many of the other kinds. `model` is the original."""
    end, fewer = torch.tensor([separator(model.tokenizer)]), -(-count // 2)
    text = torch.cat([part for tokens in texts.encode(model.tokenizer) for part in (tokens, end)]).numpy()
    if len(text) < length:
        raise InputError(f"the text has {len(text)} tokens, fewer than one window of {length}: bring more")
    code = source_tokens(model.tokenizer, held_out=True, most=fewer * length)
    probes = {"text": _whole(model, spread(text, length, count))}
    if len(code) >= length:
        probes["code"] = _whole(model, spread(code, length, fewer))
    if model.tokenizer.chat_template:
        threads = write_threads(model, new_engine, text, code, min(THREADS, 8 * fewer), length, held_out=True)
        probes["chat"] = _chat(model, threads, length, fewer)
    return probes | {"far copy": _copies(model, spread(text, length, fewer))}


def spread(tokens: Tokens, length: int, count: int) -> Tokens:
    """Up to `count` windows [rows, length], evenly spaced and without overlap."""
    count = min(count, len(tokens) // length)
    starts = np.linspace(0, len(tokens) - length, count).astype(np.int64)
    return np.array(tokens[starts[:, None] + np.arange(length)], np.int64)


def _whole(model: LanguageModel, windows: Tokens) -> Probe:
    return Probe(torch.from_numpy(opened(model, windows)), torch.ones(windows.shape, dtype=torch.bool))


def _copies(model: LanguageModel, windows: Tokens) -> Probe:
    """Each window ends with a passage from its first half."""
    (ids, scored), length = _whole(model, windows), windows.shape[1]
    size = min(PASSAGE, length // 4)
    for row, window in enumerate(ids):
        start = 1 + (length // 2 - size) * row // len(ids)
        window[-size:] = window[start : start + size]
    scored[:, : CUE - size] = False
    return Probe(ids, scored)


def _chat(model: LanguageModel, threads: list[Thread], length: int, count: int) -> Probe:
    """Only the model's own answers are scored. The template may have changed how their ends are tokenized."""
    rng, rows, scored = np.random.default_rng(0), [], torch.zeros(count, length, dtype=torch.bool)
    for row in range(count):
        ids, turns = weave(model, threads, length, rng)
        rows.append(ids)
        haystack, done = np.array(ids, np.int64).tobytes(), 0
        for _, answer in turns:
            inner = np.array(continuing(model.tokenizer, f" {answer}")[3:-1], np.int64)
            if len(inner) and (found := haystack.find(inner.tobytes(), 8 * done)) >= 0:
                scored[row, found // 8 : (done := found // 8 + len(inner))] = True
    return Probe(torch.tensor(rows), scored)
