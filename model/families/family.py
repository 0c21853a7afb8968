"""What a checkpoint format has to say about a language model."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from heedful.model.checkpoint import WEIGHTS, read_json, read_tensors
from heedful.model.errors import InputError
from heedful.model.lm_config import LMConfig
from heedful.model.text.tokenizer import Tokenizer
from heedful.model.text.tokenizer_files import tokenizer_in

INDEX = f"{WEIGHTS}.index.json"

Parts = dict[str, list[Tensor]]  # by our name, the stored tensors whose rows make up a weight. They map the file


class Family(ABC):
    config: LMConfig

    @abstractmethod
    def __init__(self, header: dict[str, Any]) -> None:
        """Read config.json."""

    @abstractmethod
    def weights(self, folder: Path) -> Parts: ...

    def arrange(self, name: str, weight: Tensor) -> Tensor:
        """A last change to one of our weights, once it is put together."""
        return weight

    def tokenizer(self, folder: Path) -> Tokenizer:
        size, found = self.config.vocab_size, tokenizer_in(folder)
        if found and len(found) > size:
            return Tokenizer.absent(size, f"its tokenizer has {len(found)} tokens for an embedding of {size}")
        return found or Tokenizer.absent(size)

    def prompting(self, folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
        """The config's fields that depend on more than config.json."""
        return {}


def read_shards(folder: Path) -> dict[str, Tensor]:
    """The tensors of one safetensors file, or of all that an index lists."""
    if (folder / WEIGHTS).is_file():
        return read_tensors(folder / WEIGHTS)
    if not (folder / INDEX).is_file():
        raise InputError(f"there is no {WEIGHTS}. Only safetensors are read, since a pickle (.bin, .pt) can run code")
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or any(Path(str(file)).name != file for file in places.values()):
        raise InputError(f"{INDEX} needs a weight_map that names files in the same folder")
    return {name: tensor for file in set(places.values()) for name, tensor in read_tensors(folder / file).items()}


def rename(stored: Mapping[str, Tensor], names: Mapping[str, Sequence[str]], layers: int) -> Parts:
    """`names` gives the stored modules for each of ours, with # for a layer's number. No tensor may be left over."""
    left, parts = dict(stored), {}
    for pattern, sources in names.items():
        for layer in map(str, range(layers if "#" in pattern else 1)):
            ours = pattern.replace("#", layer)
            for suffix in ".weight", ".bias":
                wanted = [source.replace("#", layer) + suffix for source in sources]
                if missing := [name for name in wanted if name not in left]:
                    if suffix == ".weight":
                        raise InputError(f"the weights lack {missing[0]}")
                    continue
                is_bare = ours.endswith("_gain") and suffix == ".weight"  # a parameter, and not a module
                parts[ours if is_bare else ours + suffix] = [left.pop(name) for name in wanted]
    if left:
        raise InputError(f"the weights hold {min(left)}, which config.json has no place for")
    return parts


def require(field: str, value: Any, *supported: Any) -> None:
    """Refuse a value that would change the model's results in a way that we don't compute."""
    if value not in supported:
        choices = ", ".join(map(json.dumps, supported))
        raise InputError(f"config.json's {field} is {json.dumps(value)[:80]}, which is not supported (only {choices})")
