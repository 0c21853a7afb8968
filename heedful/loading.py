"""`heedful.load`: from a name or a folder to a model."""

import os
import pkgutil
from pathlib import Path
from typing import Any

import torch

from heedful.model import checkpoint
from heedful.model.devices import pick_device
from heedful.model.errors import InputError

WEIGHTS = Path(__file__).parent / "weights"
DEFAULT = "selective"
KINDS = {  # imported on first use
    "language model": "heedful.model.lm:LanguageModel",
    "translator": "heedful.model.translation.recurrent:RecurrentTranslator",
    "bag classifier": "heedful.model.bags:BagClassifier",
}


def shipped() -> list[str]:
    """The names of the models in the package, the default first."""
    names = (config.parent.name for config in WEIGHTS.glob(f"*/{checkpoint.CONFIG}"))
    return sorted(names, key=lambda name: (name != DEFAULT, name))


def load(
    source: str | os.PathLike[str] = DEFAULT, device: str | torch.device = "cpu", dtype: torch.dtype | None = None
) -> Any:
    """Open a shipped model by name, or a checkpoint by folder, ready for inference.

    A shipped name wins over a folder of that name: write `./selective` for the folder.
    `dtype` defaults to bfloat16 for a language model on CUDA, and otherwise to float32.
    """
    device = pick_device(device)
    folder = WEIGHTS / source if source in shipped() else Path(source).expanduser()
    if not folder.is_dir():
        raise InputError(f"{source} is neither a folder nor a shipped model ({', '.join(shipped())})")
    saved = checkpoint.read(folder)
    if saved.kind not in KINDS:
        raise InputError(f"{folder} holds an unknown kind of model, {saved.kind!r}")
    return pkgutil.resolve_name(KINDS[saved.kind]).restore(saved).place(device, dtype)
