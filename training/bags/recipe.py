"""Training the bag classifier. The loss knows each bag's largest digit, and never which image shows it."""

import math
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional
from torch.optim import AdamW, Optimizer

from heedful.model.bags.classifier import BagClassifier, BagConfig
from heedful.model.errors import InputError
from heedful.training.bags.evaluate import draw_bags, measure
from heedful.training.bags.mnist import Digits
from heedful.training.recipe import Decay, Preset, Rate, Recipe, Schedule, digest

HELD_OUT = 12  # the last twelfth of the training digits validates: 5,000 of MNIST's


class BagPreset(Preset):
    model: BagConfig = BagConfig()
    min_size: PositiveInt = 1  # images in a bag
    max_size: int = Field(default=10, ge=1, le=256)
    images: int = Field(default=128, ge=2, le=2**16)  # encoded in a step
    bags: int = Field(default=256, ge=1, le=2**16)  # drawn from those images; a bag costs far less than an image
    distortion: float = Field(default=1.0, ge=0, le=2)  # how much the images are warped
    learning_rate: Rate = 3e-3
    weight_decay: Decay = 0.05
    label_smoothing: float = Field(default=0.05, ge=0, lt=1)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.min_size > self.max_size:
            raise ValueError(f"min_size, {self.min_size}, is above max_size, {self.max_size}")
        return self


PRESETS = {
    "cpu": BagPreset(schedule=Schedule(steps=10_000, warmup=100, decay=0.7, validate_every=1000, save_every=1000)),
    "quick": BagPreset(schedule=Schedule(steps=3000, warmup=100, decay=0.7, validate_every=500, save_every=500)),
}


def distort(images: Tensor, amount: float) -> Tensor:
    """[N, 28, 28], each turned, stretched, shifted and bent a little, and with its ink made lighter or heavier."""
    count, side, _ = images.shape

    def uniform(limit: float, *shape: int) -> Tensor:
        return (torch.rand(count, *shape, device=images.device) * 2 - 1) * limit * amount

    angle = uniform(math.radians(12))
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(count, 2, 2)
    affine = torch.cat([turn * uniform(0.08, 1, 1).exp() + uniform(0.1, 2, 2), uniform(0.1, 2, 1)], 2)
    # The warp is smooth, so it is worked out on a coarse grid.
    coarse = functional.affine_grid(affine, [count, 1, 5, 5], align_corners=True) + uniform(0.08, 5, 5, 2)
    grid = functional.interpolate(coarse.permute(0, 3, 1, 2), (side, side), mode="bilinear", align_corners=True)
    ink = functional.grid_sample(images[:, None] / 255, grid.permute(0, 2, 3, 1), align_corners=True)[:, 0]
    weight = uniform(1.2, 1, 1).exp()
    return 255 * weight * ink / (1 + (weight - 1) * ink)


def lookalikes(labels: NDArray[np.uint8], count: int, size: int, rng: np.random.Generator) -> Tensor:
    """Members [count, size] whose rows each stay within one to three neighbouring digits.

    Left to chance, large bags are nearly all labelled 8 or 9, and a model never learns that one 3 outweighs nine 2s.
    """
    order = labels.argsort(kind="stable")
    lowest = rng.choice(labels, (count, 1))
    start, stop = labels[order].searchsorted([lowest, lowest + rng.integers(1, 4, (count, 1))])
    return torch.from_numpy(order[rng.integers(start, stop, (count, size))])


class BagRecipe(Recipe):
    preset: BagPreset
    model: BagClassifier

    def __init__(self, preset: BagPreset, digits: Digits, device: torch.device) -> None:
        if len(digits.labels) < HELD_OUT:
            raise InputError(f"training needs at least {HELD_OUT} digits, and got {len(digits.labels)}")
        self.preset, self.sizes = preset, (preset.min_size, preset.max_size)
        self.data_digest = digest(array.tobytes() for array in digits)
        self.images, self.labels = torch.from_numpy(digits.images).to(device), digits.labels
        self.trained = len(self.labels) - len(self.labels) // HELD_OUT
        torch.manual_seed(preset.schedule.seed)
        self.model = BagClassifier(preset.model).to(device)
        self.bfloat16 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    def optimizers(self) -> list[Optimizer]:
        preset = self.preset
        return [AdamW(self.model.parameters(), preset.learning_rate, weight_decay=preset.weight_decay)]

    def backward(self, step: int, rng: np.random.Generator) -> dict[str, Tensor]:
        preset = self.preset
        chosen = rng.integers(self.trained, size=preset.images)
        labels = self.labels[chosen]
        bags = draw_bags(rng, preset.bags, self.sizes, preset.images)
        bags.members[: preset.bags // 2, 1:] = lookalikes(labels, preset.bags // 2, preset.max_size - 1, rng)

        images = distort(self.images[chosen], preset.distortion)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16):
            features = self.model.encode(images)
        logits, _ = bags.run(self.model, features.float())
        largest = bags.digits(labels).amax(1).to(logits.device)
        loss = functional.cross_entropy(logits, largest, label_smoothing=preset.label_smoothing)
        loss.backward()
        return {"loss": loss}

    def validate(self) -> dict[str, float]:
        features = self.model.encode(self.images[self.trained :])
        return measure(self.model, features, self.labels[self.trained :], self.sizes, count=10_000)._asdict()
