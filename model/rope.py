"""Rotary positions. Channel m is paired with channel m + head_dim / 2."""

import math

import torch
from torch import Tensor

from heedful.model.lm_config import LMConfig

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, each [*positions' shape, 1, head_dim]


def rotation(positions: Tensor, config: LMConfig) -> Rotation | None:
    """None for a model without RoPE."""
    if config.positions != "rope":
        return None
    angles = positions[..., None, None] * _frequencies(config, positions.device)
    cos, sin = angles.cos(), angles.sin()
    if config.rope_scaling and (gain := config.rope_scaling.gain) != 1:
        cos, sin = cos * gain, sin * gain
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, turn: Rotation) -> Tensor:
    """x: [*positions' shape, heads, head_dim]."""
    cos, sin = turn if turn[0].dtype == x.dtype else (part.to(x.dtype) for part in turn)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def _frequencies(config: LMConfig, device: torch.device) -> Tensor:
    """Radians a token, by pair. Scaling slows down the pairs that made few full turns in the original context."""
    size, theta, scaling = config.head_dim, config.rope_theta, config.rope_scaling
    pairs = torch.arange(size // 2, device=device)
    plain: Tensor = 1 / theta ** (2 * pairs / size)
    if scaling is None:
        return plain
    if scaling.kind == "linear":
        return plain / scaling.factor
    context = scaling.original_context / (2 * math.pi)  # times a frequency, it gives the turns
    if scaling.kind == "llama3":  # blends by the turns
        slowed = (scaling.most_turns - context * plain) / (scaling.most_turns - scaling.fewest_turns)
    else:  # YaRN blends by the pair's number
        first, last = (
            size / 2 * math.log(context / turns, theta) for turns in (scaling.most_turns, scaling.fewest_turns)
        )
        if scaling.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        slowed = (pairs - first) / (last - first or 0.001)
    slowed = slowed.clamp(0, 1)
    return plain / scaling.factor * slowed + plain * (1 - slowed)
