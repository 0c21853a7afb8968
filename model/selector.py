"""The head that conversion adds to a pretrained layer. It only votes: it has no values, and no positions."""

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

    @torch.no_grad()
    def prime(self, gain: Tensor, x: Tensor) -> None:
        """Start from equal, slow votes on every key. `gain` is the layer's own, and x is a sample of its input."""
        size = self.split[0]
        self.norm.weight.copy_(gain)
        self.norm.weight /= self.norm(x.float()).square().mean(-1).sqrt().median()
        self.ballot.weight[: 2 * size] *= 0.3
        self.ballot.bias[: 2 * size] = 0
        self.ballot.bias[[0, size]] = 3 * (size / 64) ** 0.25  # the same first vote at any size

    def forward(self, ballot: Tensor) -> tuple[Tensor, Tensor]:
        """From ballots [..., features] to q and k [..., size]."""
        q, k, hidden = ballot.split_with_sizes(self.split, -1)
        wide = torch.promote_types(ballot.dtype, torch.float32)  # the rate goes into an exponential
        r = (gelu(hidden.to(wide)) * self.rate.weight[0]).sum(-1, keepdim=True) + self.rate.bias
        return q, (k * (SLOPE * r + OFFSET).clamp(max=0).exp()).to(k.dtype)
