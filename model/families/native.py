"""heedful's own checkpoints, whose fields and names need no mapping."""

from pathlib import Path
from typing import Any

from heedful.model import checkpoint
from heedful.model.errors import InputError
from heedful.model.families.family import Family, Parts
from heedful.model.lm_config import LMConfig
from heedful.model.text.tokenizer import Tokenizer


class Native(Family):
    def __init__(self, header: dict[str, Any]) -> None:
        if "config" not in header:
            raise InputError(f"{checkpoint.CONFIG} lacks config")
        self.config = LMConfig.parse(header["config"])

    def weights(self, folder: Path) -> Parts:
        return {name: [tensor] for name, tensor in checkpoint.read(folder).weights.items()}

    def tokenizer(self, folder: Path) -> Tokenizer:
        settings = checkpoint.read_json(folder / checkpoint.TOKENIZER_SETTINGS, {})
        return Tokenizer(checkpoint.read_tokenizer(folder), settings)
