"""`heedful.load`: from a name, a folder or a hub id to a model."""

import json
import os
import pkgutil
from pathlib import Path
from typing import Any

import torch

from heedful.model import checkpoint, families
from heedful.model.devices import pick_device
from heedful.model.errors import InputError
from heedful.model.families.assembly import assemble
from heedful.model.fetch import MODEL_FILES, fetch, is_hub_id

WEIGHTS = Path(__file__).parent / "weights"
DEFAULT = "selective"
KINDS = {  # heedful's other checkpoints by their `kind`, imported on first use
    "translator": "heedful.model.translation.recurrent:RecurrentTranslator",
    "bag classifier": "heedful.model.bags:BagClassifier",
}
ARCHITECTURES = {  # Hugging Face's translators by their `model_type`; each class has `from_folder`
    "marian": "heedful.model.translation.hub:HubTranslator",
    "t5": "heedful.model.translation.hub:HubTranslator",
}


def shipped(kind: str | None = None) -> list[str]:
    """The names of the models in the package, or of those of one kind, the default first."""
    folders = (config.parent for config in WEIGHTS.glob(f"*/{checkpoint.CONFIG}"))
    names = (folder.name for folder in folders if kind is None or _config_field(folder, "kind") == kind)
    return sorted(names, key=lambda name: (name != DEFAULT, name))


def load(
    source: str | os.PathLike[str] = DEFAULT,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    bos: bool | int | None = None,
) -> Any:
    """Open a shipped model by name, a checkpoint by folder, or a Hugging Face model by id, ready for inference.

    A shipped name wins over a folder of that name: write `./selective` for the folder.
    `dtype` defaults to bfloat16 for a language model on CUDA, and otherwise to float32.
    A language model can be given another `tokenizer` (a file, a folder or a hub id), and another `bos` to start
    its prompts: a token's id, True for the tokenizer's own, or False for none.
    """
    device = pick_device(device)
    folder = _locate(source)
    header = checkpoint.read_json(folder / checkpoint.CONFIG)
    try:
        if family := families.family_of(header):
            return assemble(family, folder, device, dtype, _or_shipped(tokenizer) if tokenizer else tokenizer, bos)
        if tokenizer is not None or bos is not None:
            raise InputError("only a language model takes --tokenizer or --bos")
        if architecture := _architecture(header):
            return pkgutil.resolve_name(architecture).from_folder(folder).place(device, dtype)
    except InputError as error:
        raise InputError(str(error) if str(folder) in str(error) else f"{source}: {error}") from None
    saved = checkpoint.read(folder)
    if saved.kind not in KINDS:
        raise InputError(f"{folder} holds an unknown kind of model, {saved.kind!r}")
    return pkgutil.resolve_name(KINDS[saved.kind]).restore(saved).place(device, dtype)


def _or_shipped(source: str | os.PathLike[str]) -> str | os.PathLike[str]:
    return WEIGHTS / source if source in shipped() else source


def _locate(source: str | os.PathLike[str]) -> Path:
    folder = Path(_or_shipped(source)).expanduser()
    if folder.is_dir():
        return folder
    if not isinstance(source, str) or not is_hub_id(source):
        raise InputError(
            f"{source} is neither a folder nor a shipped model ({', '.join(shipped())}); a hub id reads OWNER/NAME"
        )
    header = checkpoint.read_json(fetch(source, [checkpoint.CONFIG]) / checkpoint.CONFIG)
    try:  # refuse before the weights are downloaded
        if families.family_of(header) is None:
            _architecture(header)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    return fetch(source, MODEL_FILES)


def _architecture(header: dict[str, Any]) -> str | None:
    """The class that opens a Hugging Face translator, or None for a folder that is not Hugging Face's."""
    model_type = str(header.get("model_type") or "")
    if model_type and model_type not in ARCHITECTURES:
        known = ", ".join(sorted([*ARCHITECTURES, *families.MODEL_TYPES]))
        raise InputError(f"it is a {model_type} model; the architectures are {known}")
    return ARCHITECTURES.get(model_type)


def _config_field(folder: Path, field: str) -> str:
    try:
        return str(json.loads((folder / checkpoint.CONFIG).read_bytes())[field])
    except (OSError, ValueError, KeyError, TypeError):  # reading it as a checkpoint names the fault
        return ""
