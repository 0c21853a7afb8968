"""Names the largest digit in a bag of images, and shows which image it looked at."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from heedful.model.bags.digits import SIDE, prepare_bag
from heedful.model.bags.images import ImageSource
from heedful.model.base import Model
from heedful.model.checkpoint import Checkpoint
from heedful.model.config import Config
from heedful.model.pooling import Attention, Combiner, masked_softmax

CHUNK = 128  # digits in the backbone at once, which bounds its memory


class BagConfig(Config):
    score: Literal["none", "independent", "dot", "general", "additive"] = "additive"
    channels: int = Field(default=32, ge=1, le=1024)  # of the first convolutions; the later ones have twice as many
    features: int = Field(default=96, ge=1, le=4096)  # per image


@dataclass(frozen=True)
class BagResult:
    label: int  # the largest digit
    probabilities: list[float]  # of the labels 0 to 9
    weights: list[float]  # per image; they sum to 1, and a blank image has 0


class EqualWeights(nn.Module):
    """No attention: the baseline that averages a bag."""

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        return masked_softmax(torch.zeros_like(features[..., 0]), mask)


def convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class BagClassifier(Model):
    """A backbone describes each image, attention pools a bag's features, and a small network reads the sum."""

    kind = "bag classifier"
    config: BagConfig

    def __init__(self, config: BagConfig) -> None:
        super().__init__()
        self.config = config
        narrow, wide, features = config.channels, 2 * config.channels, config.features
        self.backbone = nn.Sequential(
            convolution(1, narrow, kernel=5, stride=2),  # 14 × 14
            convolution(narrow, narrow),
            convolution(narrow, wide, stride=2),  # 7 × 7
            convolution(wide, wide),
            convolution(wide, wide, stride=2),  # 4 × 4
            nn.Flatten(),
            nn.Linear(wide * 4 * 4, features, bias=False),
            nn.BatchNorm1d(features),
            nn.ReLU(),
            nn.Linear(features, features),
        )
        selection = EqualWeights() if config.score == "none" else Attention(config.score, features)
        self.combiner = Combiner(nn.Identity(), selection)  # `encode` extracts features, so that padding costs nothing
        self.classifier = nn.Sequential(nn.Linear(features, features), nn.ReLU(), nn.Linear(features, 10))
        self.backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @classmethod
    def build(cls, saved: Checkpoint) -> Self:
        return cls(BagConfig.parse(saved.config))

    def encode(self, digits: Tensor) -> Tensor:
        """Prepared digits [N, 28, 28], with ink from 0 to 255, to features [N, D]."""
        planes = (digits.to(self.device, self.dtype) / 255).reshape(-1, SIDE, SIDE, 1).permute(0, 3, 1, 2)
        return torch.cat([self.backbone(chunk) for chunk in ([planes] if self.training else planes.split(CHUNK))])

    def forward(self, features: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Bags of encoded digits [B, T, D] to logits [B, 10] and weights [B, T]."""
        pooled, weights = self.combiner.pool(features, mask)
        return self.classifier(pooled), weights

    def classify(self, images: Iterable[ImageSource]) -> BagResult:
        """The largest digit in one bag of paths, file contents, Pillow images or arrays."""
        return self.classify_prepared([prepare_bag(images)])[0]

    @torch.inference_mode()
    def classify_prepared(self, bags: Sequence[NDArray[np.uint8]]) -> list[BagResult]:
        """Several results of `prepare_bag` in one batch. Blank images count as padding."""
        sizes = [len(bag) for bag in bags]
        digits = torch.from_numpy(np.concatenate(bags)).to(self.device)
        features, mask = (
            pad_sequence(list(flat.split(sizes)), batch_first=True)
            for flat in (self.encode(digits), digits.flatten(1).amax(1) > 0)
        )
        logits, weights = self(features, mask)
        return [
            BagResult(int(np.argmax(probabilities)), probabilities, padded[:size])
            for probabilities, padded, size in zip(
                logits.float().softmax(-1).tolist(), weights.tolist(), sizes, strict=True
            )
        ]
