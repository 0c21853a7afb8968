"""How a translator is trained."""

import sys
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer

from heedful.model.errors import InputError
from heedful.model.translation.network import NetworkConfig
from heedful.model.translation.recurrent import RecurrentTranslator, TranslatorConfig
from heedful.model.translation.vocabulary import PAD, START, Vocabulary
from heedful.training.muon import Muon
from heedful.training.recipe import Decay, Preset, Rate, Recipe, Schedule, digest
from heedful.training.translation.augment import Augmenter
from heedful.training.translation.batches import Batches
from heedful.training.translation.evaluate import HeldOut
from heedful.training.translation.lexicon import Lexicon
from heedful.training.translation.pairs import Pair


class TranslatorPreset(Preset):
    model: NetworkConfig
    vocabulary: int = Field(ge=300, le=16384)  # tokens, for both languages together
    batch_tokens: PositiveInt  # a side
    max_tokens: int = Field(default=128, ge=8)  # longer pairs are left out
    augment: float = Field(ge=0, le=10)  # made-up pairs for each real one
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    guidance: NonNegativeFloat = 0.1  # the weight of the lexicon's loss on the attention
    learning_rate: Rate
    weight_decay: Decay


PRESETS = {
    "cpu": TranslatorPreset(
        schedule=Schedule(steps=1600, validate_every=500, save_every=500),
        model=NetworkConfig(dim=128, hidden=256, encoder_layers=2),
        vocabulary=2000,
        batch_tokens=1500,
        augment=0.1,
        learning_rate=6e-3,
        weight_decay=0.02,
    ),
    "gpu": TranslatorPreset(  # the shipped models
        schedule=Schedule(steps=5500, warmup=100, decay=0.7, validate_every=1000, save_every=1000),
        model=NetworkConfig(dropout=0.15),
        vocabulary=6000,
        batch_tokens=16384,
        augment=0.5,
        learning_rate=4e-3,
        weight_decay=0.25,
    ),
    "multi30k": TranslatorPreset(  # a small corpus needs more regularisation
        schedule=Schedule(steps=2000, warmup=100, decay=0.7, validate_every=1000, save_every=1000),
        model=NetworkConfig(dropout=0.25),
        vocabulary=6000,
        batch_tokens=8192,
        augment=0.05,
        learning_rate=4e-3,
        weight_decay=0.5,
    ),
}


class TranslatorRecipe(Recipe):
    preset: TranslatorPreset
    model: RecurrentTranslator

    def __init__(
        self,
        preset: TranslatorPreset,
        languages: tuple[str, str],
        train: Sequence[Pair],
        valid: Sequence[Pair],
        device: torch.device,
    ) -> None:
        config = TranslatorConfig.parse({"source": languages[0], "target": languages[1], "network": preset.model})
        self.preset, seed = preset, preset.schedule.seed
        self.data_digest = digest("\t".join(pair).encode() for pair in [languages, *train])
        self._valid = HeldOut(languages, valid)

        vocabulary = Vocabulary.learn([text for pair in train for text in pair], preset.vocabulary)
        made_up = Augmenter(train, seed).make(round(preset.augment * len(train)))
        encoded = [(vocabulary.encode(source), vocabulary.encode(target)) for source, target in [*train, *made_up]]
        fits = [max(map(len, pair)) <= preset.max_tokens for pair in encoded]
        if not any(fits[: len(train)]):
            raise InputError(f"every pair is longer than max_tokens ({preset.max_tokens}): split them into sentences")
        if left_out := fits[: len(train)].count(False):
            print(f"pairs left out for being longer than max_tokens ({preset.max_tokens}): {left_out}", file=sys.stderr)
        encoded = [pair for pair, fit in zip(encoded, fits, strict=True) if fit]
        self._batches = Batches(encoded, preset.batch_tokens, seed, device)
        self._lexicon = Lexicon(self._batches, len(vocabulary), device)

        torch.manual_seed(seed)
        self.model = RecurrentTranslator(config, vocabulary).to(device)

    def optimizers(self) -> list[Optimizer]:
        """Muon for the layers' matrices, and AdamW for the embeddings and the vectors."""
        rate, decay, table = self.preset.learning_rate, self.preset.weight_decay, self.model.network.embedding.weight
        matrices = [weight for weight in self.model.parameters() if weight.ndim == 2 and weight is not table]
        vectors = [weight for weight in self.model.parameters() if weight.ndim == 1]
        groups = [{"params": [table], "weight_decay": decay}, {"params": vectors, "weight_decay": 0}]
        return [
            Muon(matrices, rate, decay),
            torch.optim.AdamW(groups, rate, betas=(0.9, 0.98), fused=True),
        ]

    def backward(self, step: int, rng: np.random.Generator) -> dict[str, Tensor]:
        source, target = self._batches.at(step)
        network = self.model.network
        # cuDNN's attention plans anew for each shape, and every length of batch is a new shape.
        backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with torch.autocast("cuda", torch.bfloat16, enabled=source.is_cuda), sdpa_kernel(backends):
            logits, _, weights = network.decode(F.pad(target[:, :-1], (1, 0), value=START), network.encode(source))
            losses = F.cross_entropy(
                logits.flatten(0, 1), target.flatten(), reduction="none", label_smoothing=self.preset.label_smoothing
            )
        losses = losses.view_as(target) + self.preset.guidance * self._lexicon.loss(weights, source, target)
        real = target != PAD
        loss = (losses * real).sum() / real.sum()
        loss.backward()
        return {"loss": loss}

    def validate(self) -> dict[str, float]:
        """Greedy decoding, which is quicker than beam search and a little worse."""
        scores = self._valid.score(self._valid.translate(self.model, beam_size=1))
        return {"BLEU": scores.bleu, "chrF": scores.chrf}
