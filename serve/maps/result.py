"""A finished map, and its formats."""

import io
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from heedful.kernels.maps.grid import View
from heedful.kernels.maps.trace import ALIVE, Work
from heedful.serve.maps.options import Format


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionMap:
    """The fields of the JSON answer, which leaves out those that are None."""

    kind: str  # of model
    view: View
    layers: list[int]
    heads: list[int]
    queries: tuple[int, int]  # the window, as [start, stop]
    keys: tuple[int, int]
    query_length: int  # of the whole map, in tokens
    key_length: int
    pooling: int  # tokens along each side of a cell
    query_tokens: list[str] | None = field(default=None, repr=False)  # of the window, however it is pooled
    key_tokens: list[str] | None = field(default=None, repr=False)
    prompt_length: int | None = None  # language models: the tokens before the generated ones
    generated_text: str | None = None
    target: str | None = None  # translators
    label: int | None = None  # bags
    weights: NDArray[np.float32] | None = None  # [layers, heads, rows, columns]
    history: NDArray[np.float32] | None = None  # in place of `weights`
    died_at: NDArray[np.int64] | None = None  # [layers, keys of the window]; -1, or null in JSON, while alive
    eviction_bounds: list[float | None] | None = None  # by layer; None where keys never die

    @property
    def values(self) -> NDArray[np.float32]:
        """`weights` or `history`, whichever the view has."""
        values = self.history if self.weights is None else self.weights
        assert values is not None
        return values

    def encode(self, format: Format) -> Work[bytes]:
        if format == "json":
            return (yield from self._json())
        if format == "png":
            from heedful.serve.maps.picture import paint  # matplotlib is slow to import

            return (yield from paint(self))
        file = io.BytesIO()
        np.save(file, self.values)
        return file.getvalue()

    def _json(self) -> Work[bytes]:
        given = {each.name: value for each in fields(AttentionMap) if (value := getattr(self, each.name)) is not None}
        arrays = {name: given.pop(name) for name in ("weights", "history", "died_at") if name in given}
        parts = [orjson.dumps(given)[:-1]]
        for name, array in arrays.items():
            parts.append(f',"{name}":'.encode())
            yield from _write(array, parts)
        return b"".join([*parts, b"}"])


def _write(array: NDArray[Any], parts: list[bytes]) -> Work[None]:
    """orjson is ten times as fast as json on numbers. It holds the GIL, so it gets a part at a time."""
    if array.ndim == 1 or array.size <= 2**18:
        text = orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY)
        parts.append(text.replace(b"%d" % ALIVE, b"null") if array.dtype == np.int64 else text)
        yield
        return
    for index, part in enumerate(array):
        parts.append(b"," if index else b"[")
        yield from _write(part, parts)
    parts.append(b"]")
