"""The head that conversion adds to a pretrained layer. It only votes: it has no values, and no positions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from heedful.model.lm_config import SelectorConfig

SLOPE, OFFSET = 3.0, -7.0  # a key's rate is exp(SLOPE · r + OFFSET), at most 1. At r = 0 it lasts thousands of tokens


class Selector(nn.Module):
    """One linear map of the layer's input gives a token's ballot: its q, its k, and the hidden units of its rate.

    The rate scales k, so it says how fast the token fades whatever comes later, and q·k says what hastens that.
    """

    def __init__(self, width: int, config: SelectorConfig, norm_eps: float) -> None:
        super().__init__()
        self.split = [config.size, config.size, config.hidden]
        self.norm = nn.RMSNorm(width, norm_eps)
        self.ballot = nn.Linear(width, sum(self.split))
        self.rate = nn.Linear(config.hidden, 1)

    def forward(self, ballot: Tensor) -> tuple[Tensor, Tensor]:
        """From ballots [..., features] to q and k [..., size]."""
        return _read(ballot, self.split, self.rate.weight, self.rate.bias)


def read_together(selectors: Sequence[Selector], ballots: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """From each layer's ballots [batch, features] to q and k [layers, batch, size]."""
    weights, biases = torch.stack([it.rate.weight for it in selectors]), torch.stack([it.rate.bias for it in selectors])
    return _read(torch.stack([*ballots]), selectors[0].split, weights, biases[:, None])


def _read(ballot: Tensor, split: list[int], weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    q, k, hidden = ballot.split_with_sizes(split, -1)
    wide = torch.promote_types(ballot.dtype, torch.float32)  # the rate goes into an exponential
    r = (gelu(hidden.to(wide)) * weight).sum(-1, keepdim=True) + bias
    return q, (k * (SLOPE * r + OFFSET).clamp(max=0).exp()).to(k.dtype)
