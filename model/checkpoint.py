"""The checkpoint format: a folder of config.json, model.safetensors and, for text, a tokenizer."""

import json
import os
import re
import shutil
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from heedful.model.errors import InputError

FORMAT = "heedful/1"
CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.model"
TOKENIZER_JSON, TOKENIZER_SETTINGS = "tokenizer.json", "tokenizer_config.json"
CONTENTS = WEIGHTS, TOKENIZER, TOKENIZER_JSON, TOKENIZER_SETTINGS  # all but the config
RECORDS = "metrics.jsonl", "loss.png"  # which a training run writes before its first checkpoint
SCALE = ":scale"  # an int8 tensor `name` is multiplied, row by row, by `name:scale`
SMALLEST_INT8 = 4096  # elements; smaller tensors save little and are often the sensitive ones

_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')


@dataclass(frozen=True)
class Checkpoint:
    kind: str
    config: dict[str, Any]
    weights: dict[str, Tensor]
    tokenizer: bytes | None = None
    tokenizer_settings: dict[str, Any] = field(default_factory=dict)


def read(folder: Path) -> Checkpoint:
    header = read_header(folder)
    tensors = read_tensors(folder / WEIGHTS)
    for name in [name for name in tensors if name + SCALE in tensors]:
        tensors[name] = tensors[name] * tensors.pop(name + SCALE)
    settings = read_json(folder / TOKENIZER_SETTINGS, {})
    return Checkpoint(str(header["kind"]), header["config"], tensors, read_tokenizer(folder), settings)


def write(folder: Path, saved: Checkpoint, *, int8: bool = False) -> None:
    """Whenever this is interrupted, `folder` holds the old checkpoint or the new one, whole.

    A new checkpoint appears by one rename of its folder, and newer weights by one rename of their file.
    No single rename could swap in a different model, so that is refused.
    """
    header = {"format": FORMAT, "kind": saved.kind, "config": saved.config}
    weights = pack_tensors(_quantise(saved.weights) if int8 else saved.weights)
    if not is_vacant(folder):
        same = (folder / CONFIG).is_file() and read_header(folder) == header
        same = same and read_json(folder / TOKENIZER_SETTINGS, {}) == saved.tokenizer_settings
        if not same or read_tokenizer(folder) != saved.tokenizer:
            raise InputError(f"{folder} holds other files or another model: choose a new folder")
        replace_file(folder / WEIGHTS, weights)
        return
    folder = folder.resolve()
    draft = _draft_of(folder)
    draft.mkdir(parents=True)
    try:
        replace_file(draft / WEIGHTS, weights)
        if saved.tokenizer is not None:
            replace_file(draft / tokenizer_name(saved.tokenizer), saved.tokenizer)
        if saved.tokenizer_settings:
            replace_file(draft / TOKENIZER_SETTINGS, json.dumps(saved.tokenizer_settings, indent=2).encode() + b"\n")
        replace_file(draft / CONFIG, json.dumps(header, indent=2).encode() + b"\n")
        if folder.exists():  # empty, and perhaps a mount point, which cannot be renamed over
            for name in (*CONTENTS, CONFIG):  # without the last, it is no checkpoint yet
                if (draft / name).exists():
                    (draft / name).rename(folder / name)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def is_vacant(folder: Path) -> bool:
    """Whether `folder` is missing, or holds only hidden files, records and what an interrupted first write has left."""
    if not folder.is_dir():
        return not folder.exists()
    leftovers = RECORDS + (CONTENTS if any(folder.glob(f".draft-*/{CONFIG}")) else ())
    return all(path.name.startswith(".") or path.name in leftovers for path in folder.iterdir())


def replace_file(path: Path, content: bytes) -> None:
    """Write `path` so that it is never seen half done, even after a power cut."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def pack_tensors(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{path} is missing, truncated or damaged: {error}") from None


def read_json(path: Path, default: dict[str, Any] | None = None) -> dict[str, Any]:
    """A JSON object. With a default, the file may be missing."""
    if not path.is_file():
        if default is None:
            raise InputError(f"{path.parent} is not a checkpoint: it has no {path.name}")
        return default
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold a JSON object")
    return fields


def read_header(folder: Path) -> dict[str, Any]:
    header = read_json(path := folder / CONFIG)
    if (found := header.get("format")) != FORMAT:
        raise InputError(f"{path} has format {found!r}, and this version of heedful reads {FORMAT!r}")
    if missing := {"kind", "config"} - header.keys():
        raise InputError(f"{path} lacks {' and '.join(sorted(missing))}")
    return header


def read_tokenizer(folder: Path) -> bytes | None:
    paths = folder / TOKENIZER_JSON, folder / TOKENIZER
    return next((path.read_bytes() for path in paths if path.is_file()), None)


def tokenizer_name(file: bytes) -> str:
    return TOKENIZER_JSON if _JSON_OBJECT.match(file) else TOKENIZER


def _draft_of(folder: Path) -> Path:
    """A hidden folder on the same file system."""
    return (folder if folder.exists() else folder.parent) / f".draft-{uuid.uuid4().hex}"


def _quantise(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    stored = dict(weights)
    for name, tensor in weights.items():
        if tensor.is_floating_point() and tensor.ndim >= 2 and tensor.numel() >= SMALLEST_INT8:
            peak = tensor.float().abs().amax(tuple(range(1, tensor.ndim)), keepdim=True)
            stored[name + SCALE] = scale = peak.clamp(min=1e-30) / 127
            stored[name] = (tensor / scale).round().to(torch.int8)
    return stored
