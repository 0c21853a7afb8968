"""`heedful.load`: from a name, a folder or a hub id to a model."""

import json
import os
import pkgutil
from pathlib import Path
from typing import Any

import torch

from heedful.model import adapter, checkpoint, families
from heedful.model.base import check_shapes
from heedful.model.devices import pick_device
from heedful.model.errors import InputError
from heedful.model.families.assembly import assemble
from heedful.model.fetch import MODEL_FILES, fetch, is_hub_id
from heedful.model.lm import LanguageModel

WEIGHTS = Path(__file__).parent / "weights"
DEFAULT = "selective"
KINDS = {  # heedful's other checkpoints by their `kind`, imported on first use
    "translator": "heedful.model.translation.recurrent:RecurrentTranslator",
    "bag classifier": "heedful.model.bags.classifier:BagClassifier",
}
ARCHITECTURES = {  # Hugging Face's translators by their `model_type`; each class has `from_folder`
    "marian": "heedful.model.translation.hub:HubTranslator",
    "t5": "heedful.model.translation.hub:HubTranslator",
}


def shipped(kind: str | None = None) -> list[str]:
    """The names of the models in the package, or of those of one kind, the default first.

    An adapter is listed only under its own kind, since opening it downloads its base.
    """
    kinds = {path.parent.name: _config_field(path.parent, "kind") for path in WEIGHTS.glob(f"*/{checkpoint.CONFIG}")}
    names = (name for name, found in kinds.items() if (found == kind if kind else found != adapter.KIND))
    return sorted(names, key=lambda name: (name != DEFAULT, name))


def load(
    source: str | os.PathLike[str] = DEFAULT,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    bos: bool | int | None = None,
    base: str | os.PathLike[str] | None = None,
) -> Any:
    """Open a shipped model by name, a checkpoint by folder, or a Hugging Face model by id, ready for inference.

    A shipped name wins over a folder of that name: write `./selective` for the folder.
    `dtype` defaults to bfloat16 for a language model on CUDA, and otherwise to float32.
    A language model can be given another `tokenizer` (a file, a folder or a hub id), and another `bos` to start
    its prompts: a token's id, True for the tokenizer's own, or False for none.
    An adapter opens the model that it names, or `base` (a folder or a hub id) if that model has moved.
    """
    device = pick_device(device)
    folder = _locate(source)
    header = checkpoint.read_json(folder / checkpoint.CONFIG)
    try:
        if header.get("kind") == adapter.KIND:
            return _adapted(folder, base, device=device, dtype=dtype, tokenizer=tokenizer, bos=bos)
        if base is not None:
            raise InputError("only an adapter takes --base")
        if family := families.family_of(header):
            name = str(folder.resolve() if Path(source).expanduser() == folder else source)
            return assemble(family, folder, device, dtype, tokenizer and _or_shipped(tokenizer), bos, name)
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


def _adapted(folder: Path, base: str | os.PathLike[str] | None, **options: Any) -> LanguageModel:
    saved = checkpoint.read(folder)
    config = adapter.AdapterConfig.parse(saved.config)
    source = config.base.source if base is None else base
    try:
        if not families.family_of(checkpoint.read_json(_locate(source) / checkpoint.CONFIG)):
            raise InputError(f"{source} is an adapter itself, or not a language model")
        model: LanguageModel = load(source, **options)
    except InputError as error:
        raise InputError(f"its base model cannot be opened: {error}. If it has moved, name it with --base") from None
    if model.origin is None:
        raise InputError(f"its base model, {source}, is converted already")
    config.base.require(model.origin)
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        selectors = model.add_selectors(config.selector)
    check_shapes(selectors, {name: list(tensor.shape) for name, tensor in saved.weights.items()})
    selectors.load_state_dict(saved.weights)
    return model.place(model.device, model.dtype)


def _names() -> list[str]:
    return shipped() + shipped(adapter.KIND)


def _or_shipped(source: str | os.PathLike[str]) -> str | os.PathLike[str]:
    return WEIGHTS / source if source in _names() else source


def _locate(source: str | os.PathLike[str]) -> Path:
    folder = Path(_or_shipped(source)).expanduser()
    if folder.is_dir():
        return folder
    if not isinstance(source, str) or not is_hub_id(source):
        raise InputError(
            f"{source} is neither a folder nor a shipped model ({', '.join(_names())}); a hub id reads OWNER/NAME"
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
