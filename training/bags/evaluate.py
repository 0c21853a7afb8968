"""Measuring a bag classifier on seeded bags."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from heedful.model.bags.classifier import BagClassifier
from heedful.model.bags.digits import prepare_digit
from heedful.model.bags.images import ImageSource, read_bag


class Bags(NamedTuple):
    members: Tensor  # [B, T], numbers of digits
    mask: Tensor  # [B, T]

    def digits(self, labels: NDArray[np.uint8]) -> Tensor:
        """[B, T]: the digit that each member shows, and -1 at the padding."""
        return torch.from_numpy(labels).long()[self.members].masked_fill(~self.mask, -1)

    def run(self, model: BagClassifier, features: Tensor) -> tuple[Tensor, Tensor]:
        """The model's logits and weights, given the features [N, D] of all digits."""
        members = torch.nn.functional.embedding(self.members.to(model.device), features)
        logits, weights = model(members, self.mask.to(model.device))
        return logits, weights


class Figures(NamedTuple):
    accuracy: float
    top_weight: float  # the share of bags whose heaviest image shows a largest digit


def draw_bags(rng: np.random.Generator, count: int, sizes: tuple[int, int], among: int) -> Bags:
    """Bags with sizes uniform from the least to the most, drawn with replacement from `among` digits."""
    least, most = sizes
    mask = np.arange(most) < rng.integers(least, most + 1, (count, 1))
    return Bags(torch.from_numpy(rng.integers(0, among, (count, most))), torch.from_numpy(mask))


@torch.no_grad()
def measure(
    model: BagClassifier, features: Tensor, labels: NDArray[np.uint8], sizes: tuple[int, int], count: int, seed: int = 0
) -> Figures:
    """Figures on `count` bags of the digits that have these features [N, D] and labels [N]."""
    rng, right, on_top, step = np.random.default_rng(seed), 0, 0, 1000
    for done in range(0, count, step):
        bags = draw_bags(rng, min(step, count - done), sizes, len(labels))
        logits, weights = bags.run(model, features)
        digits = bags.digits(labels)
        largest = digits.amax(1)
        right += int((logits.argmax(1).cpu() == largest).sum())
        on_top += int((digits.gather(1, weights.argmax(1, keepdim=True).cpu())[:, 0] == largest).sum())
    return Figures(right / count, on_top / count)


@torch.no_grad()
def encode_as_served(model: BagClassifier, images: Iterable[ImageSource], count: int) -> Tensor:
    """Features [N, D] of images that are read and prepared just as a user's are."""
    progress = tqdm(images, total=count, unit="image", leave=False, disable=None)
    digits = [prepare_digit(picture) for image in progress for picture in read_bag([image])]
    return model.encode(torch.from_numpy(np.stack(digits)))
