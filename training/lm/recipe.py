"""What is particular to training a language model."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from heedful.model.devices import upload
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.training.graphs import Graphs
from heedful.training.lm import batches, objective, scoring
from heedful.training.lm.head_loss import IGNORED
from heedful.training.lm.presets import LMPreset
from heedful.training.lm.tokens import Corpus, Tokens, separator
from heedful.training.muon import Muon
from heedful.training.recipe import Recipe
from heedful.training.team import Team


class LMRecipe(Recipe):
    divides_batches = True
    preset: LMPreset
    model: LanguageModel

    def __init__(self, preset: LMPreset, model: LanguageModel, corpus: Corpus) -> None:
        self.preset, self.model, self.data_digest = preset, model, corpus.digest
        self._tokens, self._team, longest = corpus.train, Team.find(), preset.longest
        self._extra = int(model.bos is None)  # without BOS, a window begins with a token that is only read
        if len(corpus.train) < longest + self._extra:
            raise InputError(
                f"the training text has {len(corpus.train)} tokens, fewer than one window of {longest}: "
                f"bring more, or lower {'stretch' if longest > preset.model.context else 'model.context'}"
            )
        if preset.windows(longest) < self._team.size:
            raise InputError(
                f"{self._team.size} processes can't share a batch of {preset.windows(longest)} windows: "
                f"set batch_tokens={self._team.size * longest} or more"
            )
        end, context = separator(corpus.tokenizer), preset.model.context
        windows = batches.spread(corpus.valid, end, context, self._extra, preset.valid_tokens)
        if not windows:
            raise InputError("the validation text is too short to score: bring more")
        self._valid = [torch.from_numpy(window) for window in windows]
        self._ordinary = np.array(corpus.tokenizer.ordinary)
        self._measures = preset.memory_loss > 0 and "selective" in model.config.operators
        # On a CPU, compiling needs a C++ compiler and takes longer than it saves.
        self._graphs = Graphs(self._accumulate) if preset.compile and model.device.type == "cuda" else None
        self._last_shape: tuple[int, ...] = ()

    def optimizers(self) -> list[Optimizer]:
        preset, inside = self.preset, set(self.model.blocks.parameters())
        matrices = [weight for weight in self.model.blocks.parameters() if weight.ndim == 2]
        others = [weight for weight in self.model.parameters() if weight.ndim != 2 or weight not in inside]
        return [
            Muon(matrices, preset.matrix_lr, preset.weight_decay),
            AdamW(others, preset.other_lr, betas=(0.9, 0.95), weight_decay=0, fused=True),
        ]

    def backward(self, step: int, rng: np.random.Generator) -> dict[str, Tensor]:
        """Every process draws the whole batch and takes its share, so their number does not change the run."""
        batch, preset, device = self.batch(step, rng), self.preset, self.model.device
        mine = batch[self._team.rank :: self._team.size]
        parts = np.array_split(mine, math.ceil(len(mine) / max(1, preset.micro_tokens // preset.window(step))))
        run: Callable[[Tensor, Tensor], Tensor] = self._accumulate
        if self._graphs:
            run = self._graphs.replay if batch.shape == self._last_shape else self._graphs.warm_up
            self._last_shape = batch.shape
        weights = (np.array([len(part) / len(batch), preset.memory_weight(step)], np.float32) for part in parts)
        shares = [run(upload(part, device), upload(pair, device)) for part, pair in zip(parts, weights, strict=True)]
        text, memory = torch.stack(shares).sum(0)
        return {"loss": text, "memory loss": memory} if self._measures else {"loss": text}

    def batch(self, step: int, rng: np.random.Generator) -> Tokens:
        """[windows, 2, length]: the tokens that the model reads, and those that it should predict."""
        preset, length = self.preset, self.preset.window(step)
        windows = batches.draw(self._tokens, preset.windows(length), length + self._extra, rng)
        progress = step / preset.schedule.steps
        scored = batches.plant_repeats(windows, self._tokens, self._ordinary, preset.repeats, progress, rng)
        inputs = scoring.inputs_for(self.model, torch.from_numpy(windows))
        targets = scoring.targets_of(self.model, torch.from_numpy(np.where(scored, windows, IGNORED)))
        return np.stack([inputs.numpy(), targets.numpy()], 1)

    def validate(self) -> dict[str, float]:
        with objective.precision(self.model.device):
            found = scoring.score(self.model, self._valid)
        return {"valid loss": found.loss, "bits/byte": found.bits_per_byte}

    def counts(self, steps: int) -> dict[str, int]:
        return {"tokens": self.preset.tokens(steps), "window": self.preset.window(steps - 1)}

    def startup_seconds(self) -> float:
        return self._graphs.seconds if self._graphs else 0.0

    def _accumulate(self, batch: Tensor, weights: Tensor) -> Tensor:
        """One micro-batch. `weights` holds its share of the batch, and the weight of the memory loss."""
        share, memory_weight = weights.unbind()
        run = objective.compiled_block() if self._graphs else objective.run_block
        both = share * objective.losses(self.model, batch, skip=self.preset.skip, measure=self._measures, run=run)
        (both[0] + memory_weight * both[1]).backward()
        return both.detach()
