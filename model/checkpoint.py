"""The checkpoint format: a folder of config.json, model.safetensors and, for text, tokenizer.model."""

import json
import os
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from heedful.model.errors import InputError

FORMAT = "heedful/1"
CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.model"
SCALE = ":scale"  # an int8 tensor `name` is multiplied, row by row, by `name:scale`
SMALLEST_INT8 = 4096  # elements; smaller tensors save little and are often the sensitive ones


@dataclass(frozen=True)
class Checkpoint:
    kind: str
    config: dict[str, Any]
    weights: dict[str, Tensor]
    tokenizer: bytes | None = None


def read(folder: Path) -> Checkpoint:
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} is not a checkpoint: it has no {CONFIG}")
    header = _read_header(folder)
    tensors = read_tensors(folder / WEIGHTS)
    for name in [name for name in tensors if name + SCALE in tensors]:
        tensors[name] = tensors[name] * tensors.pop(name + SCALE)
    return Checkpoint(str(header["kind"]), header["config"], tensors, _read_tokenizer(folder))


def write(folder: Path, saved: Checkpoint, *, int8: bool = False) -> None:
    """Whenever this is interrupted, `folder` holds the old checkpoint or the new one, whole.

    A new checkpoint appears by one rename of its folder, and newer weights by one rename of their file.
    No single rename could swap in a different model, so that is refused.
    """
    header = {"format": FORMAT, "kind": saved.kind, "config": saved.config}
    weights = pack_tensors(_quantise(saved.weights) if int8 else saved.weights)
    if not is_vacant(folder):
        same = (folder / CONFIG).is_file() and _read_header(folder) == header
        if not same or _read_tokenizer(folder) != saved.tokenizer:
            raise InputError(f"{folder} holds other files or another model: choose a new folder")
        replace_file(folder / WEIGHTS, weights)
        return
    folder = folder.resolve()
    draft = _draft_of(folder)
    draft.mkdir(parents=True)
    try:
        replace_file(draft / WEIGHTS, weights)
        if saved.tokenizer is not None:
            replace_file(draft / TOKENIZER, saved.tokenizer)
        replace_file(draft / CONFIG, json.dumps(header, indent=2).encode() + b"\n")
        if folder.exists():  # empty, and perhaps a mount point, which cannot be renamed over
            for name in (WEIGHTS, TOKENIZER, CONFIG):  # without the last, it is no checkpoint yet
                if (draft / name).exists():
                    (draft / name).rename(folder / name)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def is_vacant(folder: Path) -> bool:
    """Whether `folder` is missing, or holds only hidden files and what an interrupted first write has left."""
    if not folder.is_dir():
        return not folder.exists()
    leftovers = (WEIGHTS, TOKENIZER) if any(folder.glob(f".draft-*/{CONFIG}")) else ()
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


def _draft_of(folder: Path) -> Path:
    """A hidden folder on the same file system."""
    return (folder if folder.exists() else folder.parent) / f".draft-{uuid.uuid4().hex}"


def _read_header(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    try:
        header = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    found = header.get("format") if isinstance(header, dict) else None
    if found != FORMAT:
        raise InputError(f"{path} has format {found!r}, and this version of heedful reads {FORMAT!r}")
    if missing := {"kind", "config"} - header.keys():
        raise InputError(f"{path} lacks {' and '.join(sorted(missing))}")
    return dict(header)


def _read_tokenizer(folder: Path) -> bytes | None:
    path = folder / TOKENIZER
    return path.read_bytes() if path.exists() else None


def _quantise(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    stored = dict(weights)
    for name, tensor in weights.items():
        if tensor.is_floating_point() and tensor.ndim >= 2 and tensor.numel() >= SMALLEST_INT8:
            peak = tensor.float().abs().amax(tuple(range(1, tensor.ndim)), keepdim=True)
            stored[name + SCALE] = scale = peak.clamp(min=1e-30) / 127
            stored[name] = (tensor / scale).round().to(torch.int8)
    return stored
