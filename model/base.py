"""What every kind of model can do: be saved, restored and placed on a device."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import nn

from heedful.model import checkpoint
from heedful.model.checkpoint import Checkpoint
from heedful.model.config import Config
from heedful.model.errors import InputError


class Model(nn.Module):
    kind: ClassVar[str] = "model"  # as written in config.json and in messages
    cuda_dtype: ClassVar[torch.dtype] = torch.float32  # the default on a GPU
    config: Config

    @classmethod
    def build(cls, saved: Checkpoint) -> Self:
        """An untrained model with the checkpoint's config and tokenizer."""
        raise NotImplementedError

    def tokenizer_file(self) -> bytes | None:
        """The SentencePiece model that goes into this model's checkpoint."""
        return None

    @classmethod
    def restore(cls, saved: Checkpoint) -> Self:
        try:
            with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
                model = cls.build(saved)
        except (InputError, RuntimeError, MemoryError) as error:  # the last two: sizes that no memory holds
            raise InputError(f"this {cls.kind} checkpoint is not valid: {error}") from None
        check_shapes(model, {name: list(tensor.shape) for name, tensor in saved.weights.items()})
        model.load_state_dict(saved.weights)
        return model

    def to_checkpoint(self) -> Checkpoint:
        return Checkpoint(self.kind, self.config.model_dump(mode="json"), self.state_dict(), self.tokenizer_file())

    def save(self, folder: str | os.PathLike[str], *, int8: bool = False) -> None:
        """Write a checkpoint, atomically. `int8` stores the matrices in 8 bits, a quarter of the size."""
        folder, saved = Path(folder).expanduser(), self.to_checkpoint()
        with contextlib.suppress(InputError):  # an earlier version wrote the same config without today's new fields
            earlier = checkpoint.read_header(folder)["config"]
            if saved.kind == self.kind and self.config.parse(earlier) == self.config:
                saved = replace(saved, config=earlier)
        checkpoint.write(folder, saved, int8=int8)

    @classmethod
    def default_dtype(cls, device: torch.device) -> torch.dtype:
        return cls.cuda_dtype if device.type == "cuda" else torch.float32

    def place(self, device: torch.device, dtype: torch.dtype | None = None) -> Self:
        """Make the model ready for inference on `device`."""
        return self.to(device, dtype or self.default_dtype(device)).eval().requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype


def check_shapes(model: nn.Module, found: dict[str, list[int]]) -> None:
    """Refuse weights, given by name and shape, that are not exactly the model's."""
    if misfit := first_misfit(model, found):
        raise InputError(f"{checkpoint.WEIGHTS} does not match {checkpoint.CONFIG}: {misfit}")


def first_misfit(model: nn.Module, found: dict[str, list[int]]) -> str | None:
    wanted = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    for name in sorted(wanted | found):
        if wanted.get(name) != found.get(name):
            return f"{name} is {found.get(name, 'absent')} and should be {wanted.get(name, 'absent')}"
    return None
