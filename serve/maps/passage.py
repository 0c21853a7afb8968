"""A language model's subject: a text, replayed as far as the layers that are asked for."""

import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from heedful.kernels.maps.grid import Grid, View
from heedful.kernels.maps.trace import Trace, Work
from heedful.model import replay
from heedful.model.devices import upload
from heedful.model.errors import InputError
from heedful.serve.engine.engine import Engine
from heedful.serve.engine.options import Options
from heedful.serve.maps.options import MapOptions
from heedful.serve.maps.store import Store, W, digest
from heedful.serve.maps.subjects import Subject


@dataclass(frozen=True)
class Reader:
    """An engine, to generate with, and the longest text to map. A replay needs no room in the engine's cache."""

    engine: Engine
    limit: int  # tokens
    advice: str = "shorten the text"

    def encode(self, prompt: str | Sequence[int], new: int) -> list[int]:
        """The prompt's tokens, if `new` more fit after them. A text that can't possibly fit is refused unread."""
        if prompt and isinstance(prompt, str):
            least = self.engine.model.tokenizer.fewest_tokens(prompt, self.limit)
            self._check(least, f"{len(prompt)} characters make at least {least} tokens, which")
            ids = self.engine.model.encode(prompt)
        else:
            ids = self.engine.encode(prompt)
        self._check(len(ids) + new, f"{len(ids)} tokens" + f" and max_new_tokens {new}" * bool(new))
        return ids

    def _check(self, length: int, counted: str) -> None:
        if length > self.limit:
            raise InputError(f"{counted} are over the context limit of {self.limit} tokens; {self.advice}")


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    labels: list[str]
    prompt_length: int
    generated_text: str | None

    @property
    def nbytes(self) -> int:
        return 64 * len(self.ids)


class Passage(Subject):
    def __init__(self, engine: Engine, tokens: Tokens, store: Store, key: Hashable) -> None:
        self._model, self._ids, self._store, self._key = engine.model, tokens.ids, store, key
        self.kind, self.layers, self.heads = self._model.kind, self._model.config.layers, self._model.config.heads
        self.query_tokens = self.key_tokens = tokens.labels
        self.facts = {"prompt_length": tokens.prompt_length, "generated_text": tokens.generated_text}
        self._latest: dict[str, tuple[int, object]] = {}

    def pooled(self, layer: int, view: View, heads: list[int], grid: Grid) -> Work[Tensor]:
        trace = yield from self._trace(layer)
        return (yield from trace.pooled(view, heads, grid))

    def deaths(self, layer: int) -> Work[tuple[Tensor, float | None]]:
        trace = yield from self._trace(layer)
        return (yield from trace.died_at()), trace.bound if trace.bound < math.inf else None

    def _trace(self, layer: int) -> Work[Trace]:
        def make() -> Work[Trace]:
            return (yield from replay.trace_layer(self._model, layer, (yield from self._input(layer))))

        return self._fetch("trace", layer, make)

    def _input(self, layer: int) -> Work[Tensor]:
        def make() -> Work[Tensor]:
            if layer == 0:
                return self._model.embed(
                    upload([self._ids], self._model.device), self._model.new_pass(0, len(self._ids))
                )
            return (yield from replay.run_layer(self._model, layer - 1, (yield from self._input(layer - 1))))

        return self._fetch("input", layer, make)

    def _fetch(self, what: str, layer: int, make: Callable[[], Work[W]]) -> Work[W]:
        """The latest of each is held here too, so that going up the layers needs no room in the store."""
        if what not in self._latest or self._latest[what][0] != layer:
            self._latest[what] = layer, (yield from self._store.fetch((self._key, what, layer), make))
        return cast(W, self._latest[what][1])


def read_passage(reader: Reader, prompt: str | Sequence[int], options: MapOptions, store: Store) -> Work[Passage]:
    key = reader.engine.model, digest(prompt, options.max_new_tokens)
    return Passage(reader.engine, (yield from store.fetch(key, lambda: _tokens(reader, prompt, options))), store, key)


def _tokens(reader: Reader, prompt: str | Sequence[int], options: MapOptions) -> Work[Tokens]:
    engine, new, generated = reader.engine, options.max_new_tokens, None
    config, ids = engine.model.config, reader.encode(prompt, new)
    prompt_length, length = len(ids), len(ids) + new
    if new:
        options.plan((config.layers, config.heads, length, length))  # refuse before generating
        job = engine.start(engine.prepare(ids, Options(max_new_tokens=new)))
        try:
            while not wait([job.future], timeout=0.01).done:
                yield
        finally:
            job.cancel()
        ids, generated = ids + job.result().token_ids, job.result().text
    labels = {token: engine.model.tokenizer.label(token) for token in set(ids)}
    return Tokens(ids, [labels[token] for token in ids], prompt_length, generated)
