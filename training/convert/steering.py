"""Setting the weight of the memory loss, so that the share of keys alive follows a goal."""

import math

import torch
from torch import Tensor, nn

HEAD_START = 2.5  # the first goal over the last: a key that dies too early gets no gradient to say so
DESCENT = 0.25  # the share of the steps over which the goal falls
FIRST_WEIGHT = 0.1
SMOOTHING, PROPORTIONAL, INTEGRAL = 0.2, 2.0, 0.03
REACH = 9.0  # the integral moves the weight by at most exp(REACH), either way


def goal(final: float, progress: float) -> float:
    """The share of keys to hold, once `progress` of the steps are done."""
    first = max(final, min(HEAD_START * final, 0.7))
    return float(final * (first / final) ** max(0, 1 - progress / DESCENT))


class Steering(nn.Module):
    """A proportional-integral controller, in logarithms. It lives on the device, so no step waits for it."""

    error: Tensor
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("error", torch.zeros(()))
        self.register_buffer("total", torch.zeros(()))

    def weight(self) -> Tensor:
        return FIRST_WEIGHT * (PROPORTIONAL * self.error + INTEGRAL * self.total).exp()

    def observe(self, share: Tensor, wanted: float) -> None:
        error = (share.log() - math.log(wanted)).clamp(-1, 1)
        self.error.lerp_(error, SMOOTHING)
        self.total.add_(error).clamp_(-REACH / INTEGRAL, REACH / INTEGRAL)
