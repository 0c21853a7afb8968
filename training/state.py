"""What a run keeps beside its checkpoint so that it can resume."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from heedful.model import checkpoint
from heedful.model.errors import InputError
from heedful.training.recipe import Recipe
from heedful.training.team import Team

SETTINGS, STATE = ".run.json", "training.safetensors"
SAVED = ".saved"  # marks a run that has had a STATE
DIGESTS = {"data": "other data or another tokenizer", "start": "other weights to start from (see --start)"}
FREE = (  # settings that change no weight, but for rounding
    "schedule.save_every",
    "schedule.validate_every",
    "schedule.report_every",
    "micro_tokens",
    "compile",
    "skip",
)


def check_out(out: Path) -> None:
    """Refuse a folder that training would damage. Cheap, so call it before preparing data."""
    is_free = checkpoint.is_vacant(out) and not any((out / name).exists() for name in checkpoint.RECORDS)
    if not (is_free or (out / SETTINGS).exists()):
        raise InputError(f"{out} exists and is not a training run: choose a new --out")


@dataclass(frozen=True)
class RunState:
    """The weights, the optimizers and the step go into one file, so they always belong together."""

    out: Path
    recipe: Recipe
    optimizers: list[Optimizer]

    def resume(self, team: Team) -> int:
        """Load the run in `out`, or begin one. Returns the number of steps done."""
        recipe = self.recipe
        settings = recipe.preset.model_dump(mode="json") | {"data": recipe.data_digest, "start": recipe.start_digest}
        leaders, tensors = team.by_leader(lambda: (settings, self._open(settings)))
        if difference := first_difference(leaders, settings):
            raise InputError(f"every process needs the same command and data, but the first has {difference}")
        if not tensors:
            return 0
        with torch.no_grad():
            for name, tensor in self.recipe.state().items():
                tensor.copy_(tensors[f"model/{name}"])
        for number, optimizer in enumerate(self.optimizers):
            moments: dict[int, dict[str, Tensor]] = {}
            for path in (path for path in tensors if path.startswith(f"optimizer{number}/")):
                _, parameter, name = path.split("/")
                name = name.removesuffix("_buffer")  # as in the runs that 0.1.0 saved
                moments.setdefault(int(parameter), {})[name] = tensors[path].clone()
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        return int(tensors["step"])

    def save(self, step: int) -> None:
        tensors = {f"model/{name}": tensor for name, tensor in self.recipe.state().items()}
        for number, optimizer in enumerate(self.optimizers):
            for parameter, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{number}/{parameter}/{name}": value for name, value in moments.items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError(f"the weights are not finite at step {step}: lower the learning rate")
        self.recipe.save(self.out)
        checkpoint.replace_file(self.out / STATE, checkpoint.pack_tensors(tensors | {"step": torch.tensor(step)}))
        (self.out / SAVED).touch()

    def _open(self, settings: dict[str, Any]) -> dict[str, Tensor]:
        """What was saved last, if anything."""
        out = self.out
        if checkpoint.is_vacant(out):
            checkpoint.replace_file(out / SETTINGS, json.dumps(settings, indent=2).encode())
            return {}
        try:
            difference = first_difference(self._saved_settings(), settings)
        except (ValueError, TypeError):
            raise InputError(f"{out / SETTINGS} is damaged, so the run can't resume: choose a new --out") from None
        if difference:
            raise InputError(f"{out} holds a run with {difference}: repeat its command, or choose a new --out")
        if (out / STATE).exists():
            return checkpoint.read_tensors(out / STATE)
        if (out / SAVED).exists():
            raise InputError(f"{out} has lost its {STATE}, so the run can't resume: choose a new --out")
        return {}

    def _saved_settings(self) -> dict[str, Any]:
        """A field that is newer than the run had its default there."""
        saved = {"start": None, **json.loads((self.out / SETTINGS).read_bytes())}
        with contextlib.suppress(InputError):  # another kind of run
            preset = self.recipe.preset.parse({name: value for name, value in saved.items() if name not in DIGESTS})
            saved |= preset.model_dump(mode="json")
        return saved


def first_difference(theirs: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """The first of their settings that matters and is not ours."""
    given = dict(_leaves(theirs))
    for name, value in _leaves(ours):
        if name not in FREE and given.get(name, value) != value:
            return DIGESTS.get(name, f"{name}={given[name]}")
    return None


def _leaves(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
