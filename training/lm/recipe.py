"""What is particular to training a language model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim import AdamW, Muon, Optimizer

from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.model.tokenizer import Tokenizer
from heedful.training.lm import batches, scoring
from heedful.training.lm.presets import LMPreset
from heedful.training.loop import Recipe, digest


class LMRecipe(Recipe):
    preset: LMPreset
    model: LanguageModel

    def __init__(
        self, preset: LMPreset, train: Sequence[str], valid: Sequence[str], tokenizer: Tokenizer, device: torch.device
    ) -> None:
        self.preset, context = preset, preset.model.context
        self.tokens = batches.tokenize(train, tokenizer)
        if len(self.tokens) < context:
            raise InputError(
                f"the training text has {len(self.tokens)} tokens, fewer than one window of {context}: "
                "bring more, or lower model.context"
            )
        self.data_digest = digest([tokenizer.file, self.tokens.tobytes()])
        torch.manual_seed(preset.schedule.seed)
        self.model = LanguageModel(preset.model.model_copy(update={"vocab_size": len(tokenizer)}), tokenizer).to(device)
        windows = scoring.cut(self.model, valid, context)
        self.valid = windows[:: 1 + (sum(map(len, windows)) - 1) // preset.valid_tokens]

    def optimizers(self) -> list[Optimizer]:
        preset, matrices = self.preset, [weight for weight in self.model.blocks.parameters() if weight.ndim == 2]
        others = [self.model.embedding.weight, *(weight for weight in self.model.parameters() if weight.ndim == 1)]
        return [
            Muon(matrices, preset.matrix_lr, preset.weight_decay, adjust_lr_fn="match_rms_adamw"),
            AdamW(others, preset.other_lr, betas=(0.9, 0.95), weight_decay=0, fused=True),
        ]

    def loss(self, step: int, rng: np.random.Generator) -> Tensor:
        preset, length, progress = self.preset, self.preset.window(step), step / self.preset.schedule.steps
        windows = batches.draw(self.tokens, max(1, preset.batch_tokens // length), length, rng)
        share = preset.repeats.early if progress < preset.repeats.switch else preset.repeats.late
        batches.plant_repeats(windows, self.tokens, self.model.config.vocab_size, share, rng)
        memory: list[Tensor] | None = [] if preset.memory_loss else None
        with self._autocast():
            on_device = torch.from_numpy(windows).to(self.model.device, non_blocking=True)
            loss = scoring.window_loss(self.model, on_device, memory)
        if memory:
            ramp = progress / preset.memory_ramp if progress < preset.memory_ramp else 1
            penalty = preset.memory_loss * ramp * torch.stack(memory).mean()
            loss = loss + (penalty - penalty.detach())  # it steers, but the loss that is shown stays the text's
        return loss

    def validate(self) -> dict[str, float]:
        with self._autocast():
            found = scoring.score(self.model, self.valid)
        return {"valid loss": found.loss, "bits/byte": found.bits_per_byte}

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.model.device.type == "cuda")
