"""`heedful.attention_map`."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
import torch

from heedful.model.bags.classifier import BagClassifier
from heedful.model.bags.digits import prepare_bag
from heedful.model.bags.images import ImageSource
from heedful.model.base import Model
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.serve.engine.budget import context_limit
from heedful.serve.engine.engine import Engine
from heedful.serve.maps.mapping import Given, map_of
from heedful.serve.maps.options import Format, MapOptions
from heedful.serve.maps.pacer import finish
from heedful.serve.maps.passage import Reader
from heedful.serve.maps.result import AttentionMap
from heedful.serve.maps.store import BUDGETS, Store

MAX_TOKENS = 2**22


@dataclass(frozen=True)
class _Origin:
    model: Model
    given: Given
    options: dict[str, Any]
    store: Store


@dataclass(frozen=True, kw_only=True, eq=False)
class Map(AttentionMap):
    """The answer's fields, as attributes or by name. It keeps what was replayed, so that `zoom` is quick."""

    _origin: _Origin = field(repr=False)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def zoom(self, **options: Any) -> "Map":
        """Another map of the same input. Options that are not named stay as they were; None resets one."""
        return _draw(
            _Origin(self._origin.model, self._origin.given, self._origin.options | options, self._origin.store)
        )

    def to_bytes(self, format: Format | None = None) -> bytes:
        """As the route would send it. By default, in the format that was given as an option, or else JSON."""
        format = format or self._origin.options.get("format") or "json"
        if format not in get_args(Format):
            raise InputError(f"format: expected one of {', '.join(get_args(Format))}; got {format!r}")
        return finish(self.encode(format), torch.device("cpu"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .png, .json or .npy file."""
        Path(path).write_bytes(self.to_bytes(format_of(Path(path))))


def format_of(path: Path) -> Format:
    if (suffix := path.suffix[1:].lower()) not in get_args(Format):
        raise InputError(f"{path}: the name must end in .png, .json or .npy")
    return cast(Format, suffix)


def attention_map(
    model: Model,
    text: str | Iterable[ImageSource] | None = None,
    *,
    token_ids: Sequence[int] | None = None,
    images: Iterable[ImageSource] | None = None,
    **options: Any,
) -> Map:
    """What `model` attends to in a text, in token ids or in a bag of images, which may stand in the text's place.

    `options` are those of POST /attention-map: layers, heads, queries, keys, max_size, view, max_new_tokens,
    target, languages, tokens and format. `weights` comes back as a float32 array [layers, heads, queries, keys].
    """
    if not isinstance(model, Model):
        raise InputError(f"attention_map needs a model from heedful.load; got {type(model).__name__}")
    inputs: list[Any] = [each for each in (text, token_ids, images) if each is not None]
    if len(inputs) != 1:
        raise InputError("give exactly one of text, token_ids and images")
    given: Given = inputs[0]
    if images is not None or (isinstance(model, BagClassifier) and not isinstance(given, str)):
        given = prepare_bag(inputs[0])
    elif token_ids is not None:
        given = token_ids.tolist() if isinstance(token_ids, np.ndarray | torch.Tensor) else list(token_ids)
    elif not isinstance(text, str):
        raise InputError(f"text: expected one string; got {type(text).__name__}")
    return _draw(_Origin(model, given, options, Store(BUDGETS[model.device.type])))


def _draw(origin: _Origin) -> Map:
    model, options = origin.model, MapOptions.parse(origin.options)
    with contextlib.ExitStack() as stack:
        source: Reader | Model = model
        if isinstance(model, LanguageModel):
            limit = context_limit(model, MAX_TOKENS)
            # The context sizes the engine's pool, so ask for no more than this needs. A character is 4 tokens at most.
            context = min(4 * len(origin.given) + 2 + options.max_new_tokens, limit)
            source = Reader(stack.enter_context(Engine(model, max_context=context)), limit)
        return Map(**vars(finish(map_of(source, origin.given, options, origin.store), model.device)), _origin=origin)
