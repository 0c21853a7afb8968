"""What a run keeps beside its checkpoint so that it can resume."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from heedful.model import checkpoint
from heedful.model.base import Model
from heedful.model.errors import InputError

SETTINGS, STATE = ".run.json", "training.safetensors"
SAVED = ".saved"  # marks a run that has had a STATE
FREE = ("schedule.save_every", "schedule.validate_every")  # they change no weight


def check_out(out: Path) -> None:
    """Refuse a folder that training would damage. Cheap, so call it before preparing data."""
    if not (checkpoint.is_vacant(out) or (out / SETTINGS).exists()):
        raise InputError(f"{out} exists and is not a training run: choose a new --out")


@dataclass(frozen=True)
class RunState:
    """The weights, the optimizers and the step go into one file, so they always belong together."""

    out: Path
    model: Model
    optimizers: list[Optimizer]
    settings: dict[str, Any]

    def resume(self) -> int:
        """Load the run in `out`, or begin one. Returns the number of steps done."""
        check_out(self.out)
        if checkpoint.is_vacant(self.out):
            self.out.mkdir(parents=True, exist_ok=True)
            checkpoint.replace_file(self.out / SETTINGS, json.dumps(self.settings, indent=2).encode())
            return 0
        try:
            before, now = dict(_leaves(json.loads((self.out / SETTINGS).read_bytes()))), dict(_leaves(self.settings))
        except (ValueError, AttributeError):
            raise InputError(f"{self.out / SETTINGS} is damaged, so the run can't resume: choose a new --out") from None
        if changed := [name for name in now if name not in FREE and before.get(name, now[name]) != now[name]]:
            what = "other data" if changed[0] == "data" else f"{changed[0]}={before[changed[0]]}"
            raise InputError(f"{self.out} holds a run with {what}: repeat its command to resume, or choose a new --out")
        if not (self.out / STATE).exists():
            if (self.out / SAVED).exists():
                raise InputError(f"{self.out} has lost its {STATE}, so the run can't resume: choose a new --out")
            return 0
        tensors = checkpoint.read_tensors(self.out / STATE)
        self.model.load_state_dict({name: tensors[f"model/{name}"] for name in self.model.state_dict()})
        for number, optimizer in enumerate(self.optimizers):
            moments: dict[int, dict[str, torch.Tensor]] = {}
            for path in (path for path in tensors if path.startswith(f"optimizer{number}/")):
                _, parameter, name = path.split("/")
                moments.setdefault(int(parameter), {})[name] = tensors[path].clone()
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        return int(tensors["step"])

    def save(self, step: int) -> None:
        weights = self.model.state_dict()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise InputError(f"the weights are not finite at step {step}: lower the learning rate")
        tensors = {"step": torch.tensor(step)} | {f"model/{name}": tensor for name, tensor in weights.items()}
        for number, optimizer in enumerate(self.optimizers):
            for parameter, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{number}/{parameter}/{name}": value for name, value in moments.items()}
        self.model.save(self.out)
        checkpoint.replace_file(self.out / STATE, checkpoint.pack_tensors(tensors))
        (self.out / SAVED).touch()


def _leaves(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
