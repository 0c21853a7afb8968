"""What a request asks of a map, and whether the answer would fit."""

import math
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from heedful.kernels.maps.grid import Grid, View
from heedful.model.config import Nullable
from heedful.model.errors import InputError

Format = Literal["json", "png", "npy"]

DEFAULT_SIZE = 512  # cells a side
MOST_NUMBERS = {"json": 2**22, "png": 2**22, "npy": 2**25, None: 2**28}  # None stands for arrays in Python
MOST_PANELS = 64


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a whole number, not true or false")
    return value


Index = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_not_boolean)]
Choice = Annotated[list[Index], Field(min_length=1, max_length=4096)]


class Plan(NamedTuple):
    layers: list[int]
    heads: list[int]
    grid: Grid


class MapOptions(Nullable):
    layers: Choice | None = Field(default=None, description="counted from 0; default: all")
    heads: Choice | None = Field(default=None, description="counted from 0; default: all")
    queries: tuple[Index, Index] | None = Field(default=None, description="[start, stop] of the rows; default: all")
    keys: tuple[Index, Index] | None = Field(default=None, description="[start, stop] of the columns; default: all")
    max_size: Annotated[Index, Field(ge=1)] | None = Field(
        default=None, description=f"the most cells a side; default: {DEFAULT_SIZE}, or fewer for over 16 maps"
    )
    view: View = "weights"
    format: Format | None = Field(default=None, description="default: json")
    tokens: bool = Field(default=True, description="false leaves the token lists out")
    max_new_tokens: Index = Field(default=0, description="a language model first continues the text greedily")
    target: str | None = Field(default=None, description="a translation to align; default: the translator's own")
    languages: tuple[str, str] | None = Field(default=None, description="[from, to], for a translator of several pairs")

    def plan(self, shape: tuple[int, ...]) -> Plan:
        """The part of a map [layers, heads, queries, keys] that is asked for. Too large an answer is refused."""
        layers, heads = _chosen("layers", self.layers, shape[0]), _chosen("heads", self.heads, shape[1])
        queries, keys = _window("queries", self.queries, shape[2]), _window("keys", self.keys, shape[3])
        maps, most = len(layers) * len(heads), MOST_NUMBERS[self.format]
        size = self.max_size or min(DEFAULT_SIZE, math.isqrt(MOST_NUMBERS["json"] // maps))
        grid = Grid(queries, keys, math.ceil(max(len(queries), len(keys)) / size))
        rows, columns = grid.shape
        if self.format == "png" and maps > MOST_PANELS:
            raise InputError(
                f"a PNG holds at most {MOST_PANELS} maps, and this would be {maps}; choose fewer layers or heads"
            )
        if maps * rows * columns > most:
            other = ", or use the format npy" if most < maps * rows * columns <= MOST_NUMBERS["npy"] else ""
            raise InputError(
                f"layers × heads × rows × columns would be {len(layers)} × {len(heads)} × {rows} × {columns} = "
                f"{maps * rows * columns:,} numbers, over the limit of {most:,}; choose fewer layers or heads, "
                f"narrow queries and keys, or lower max_size to {math.isqrt(most // maps)}{other}"
            )
        return Plan(layers, heads, grid)


def _chosen(field: str, asked: list[int] | None, count: int) -> list[int]:
    if asked is None:
        return list(range(count))
    if max(asked) >= count:
        raise InputError(f"{field}: there is no {field[:-1]} {max(asked)}; this model has {count}, counted from 0")
    if len(set(asked)) < len(asked):
        raise InputError(f"{field}: each {field[:-1]} may be named only once")
    return asked


def _window(field: str, asked: tuple[int, int] | None, length: int) -> range:
    start, stop = asked or (0, length)
    if not start < stop <= length:
        raise InputError(f"{field}: expected [start, stop] with start < stop <= {length}; got [{start}, {stop}]")
    return range(start, stop)
