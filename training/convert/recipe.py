"""What is particular to training selectors for a frozen model."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.utils.checkpoint import checkpoint

from heedful.model.devices import upload
from heedful.model.lm import LanguageModel
from heedful.training.convert import hardening, steering
from heedful.training.convert.divergence import divergence
from heedful.training.convert.mix import Mix
from heedful.training.convert.preset import ConvertPreset
from heedful.training.convert.student import learners, new_student
from heedful.training.convert.twins import with_selectors
from heedful.training.graphs import Graphs
from heedful.training.lm import objective
from heedful.training.muon import Muon
from heedful.training.recipe import Recipe


class ConvertRecipe(Recipe):
    """`model` is the student, and `converted` is what gets saved. Both stand on the original's tensors."""

    preset: ConvertPreset
    model: LanguageModel

    def __init__(self, preset: ConvertPreset, original: LanguageModel, mix: Mix, valid: Tensor, digest: str) -> None:
        """`valid` holds held-out windows [rows, context]."""
        self.preset, self.data_digest, self._original, self._mix, self._valid = preset, digest, original, mix, valid
        torch.manual_seed(preset.schedule.seed)
        self.converted = with_selectors(original, preset.selector).place(original.device, original.dtype)
        self._entries = preset.keep / self.converted.config.entry_share
        sample = upload(mix.draw(preset.windows, np.random.default_rng(preset.schedule.seed))[0], original.device)
        self.model = new_student(original, preset, sample, steering.goal(self._entries, 0))
        self._learners, self._steering = learners(self.model), steering.Steering().to(original.device)
        self._recomputes = _is_crowded(original, sample.numel()) if preset.recompute is None else preset.recompute
        self._graphs = Graphs(self._accumulate) if preset.compile and original.device.type == "cuda" else None
        self._is_warm = False
        self._share: float | None = None  # that `converted` holds, unless the student has moved on

    def optimizers(self) -> list[Optimizer]:
        matrices = [learner.ballot.weight for learner in self._learners]
        others = [weight for learner in self._learners for weight in (learner.ballot.bias, *learner.rate.parameters())]
        return [
            Muon(matrices, self.preset.matrix_lr, self.preset.weight_decay),
            AdamW(others, self.preset.other_lr, betas=(0.9, 0.95), weight_decay=0, fused=True),
        ]

    def backward(self, step: int, rng: np.random.Generator) -> dict[str, Tensor]:
        """Only the user's text steers. Code and chat pay the same price for a key, and hold what is worth it."""
        windows, kinds = self._mix.draw(self.preset.windows, rng)
        run: Callable[[Tensor, Tensor], Tensor] = self._accumulate
        if self._graphs:
            run = self._graphs.replay if self._is_warm else self._graphs.warm_up
        self._is_warm, self._share, weight = True, None, self._steering.weight()
        loss, *alive = run(upload(windows, self.model.device), weight)
        wanted = steering.goal(self._entries, step / self.preset.schedule.steps)
        if texts := [share for share, kind in zip(alive, kinds, strict=True) if kind == "text"]:
            self._steering.observe(torch.stack(texts).mean(), wanted)
        return {"loss": loss, "keys alive": torch.stack(alive).mean(), "memory weight": weight}

    def validate(self) -> dict[str, float]:
        share, total = self._harden(), torch.zeros((), device=self.model.device)
        for batch in hardening.batches(self.converted, self._valid):
            pair = (m.final_norm(m.features(batch)).flatten(0, 1) for m in (self._original, self.converted))
            total += len(batch) * divergence(next(pair), next(pair), self.model.head, bool(self._graphs))[0]
        return {"valid loss": total.item() / len(self._valid), "cache share": share}

    def state(self) -> Mapping[str, Tensor]:
        return nn.ModuleDict({"selectors": self.model.selectors(), "steering": self._steering}).state_dict()

    def save(self, out: Path) -> None:
        self._harden()
        self.converted.save(out)

    def counts(self, steps: int) -> dict[str, int]:
        return {"tokens": steps * self.preset.windows * self.preset.context}

    def startup_seconds(self) -> float:
        return self._graphs.seconds if self._graphs else 0.0

    def _harden(self) -> float:
        if self._share is None:
            weights = [learner.served() for learner in self._learners]
            self._share = hardening.harden(self.converted, weights, self._valid, self._mix.inventor, self.preset)
        return self._share

    def _accumulate(self, windows: Tensor, memory_weight: Tensor) -> Tensor:
        """Returns the KL, and then each window's share of keys alive."""
        with torch.no_grad():
            teacher, _ = self._read(self._original, windows)
        student, held = self._read(self.model, windows)
        loss, gradient = divergence(teacher, student, self.model.head, bool(self._graphs))
        torch.autograd.backward([student, torch.stack(held).mean()], [gradient, memory_weight])
        return torch.cat([loss[None], torch.stack([learner.alive for learner in self._learners]).mean(0)])

    def _read(self, model: LanguageModel, windows: Tensor) -> tuple[Tensor, list[Tensor]]:
        """What the output head reads [tokens, width], and each selective layer's memory loss."""
        run, learns = objective.compiled_block() if self._graphs else objective.run_block, model is self.model
        if learns and self._recomputes:
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        step, held = model.new_pass(0, windows.shape[1], memory=[]), []
        with objective.precision(model.device):
            x = model.embed(windows, step).requires_grad_(learns)  # or the first layer would compile on its own
            for block in model.blocks:
                x, memory = run(block, x, step)
                held += memory
        return model.final_norm(x).flatten(0, 1), held


def _is_crowded(model: LanguageModel, tokens: int) -> bool:
    """Whether the activations of a backward pass would take a third of the GPU memory that the weights leave."""
    if model.device.type != "cuda":
        return False
    config = model.config
    needed = tokens * config.layers * (10 * config.width + 2 * config.hidden) * model.dtype.itemsize
    total: int = torch.cuda.get_device_properties(model.device).total_memory
    return 3 * needed > total - torch.cuda.memory_allocated(model.device)
