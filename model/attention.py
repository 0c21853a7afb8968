"""A language model's attention layer: its weights, and how they make q, k and v."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from heedful.kernels.selective.bound import margin
from heedful.model.lm_config import LMConfig

ROUNDING = 1.02  # how far 16-bit arithmetic can stretch a product of two normalised vectors

Rotation = tuple[Tensor, Tensor]  # RoPE's cosines and signed sines, each [*positions' shape, head_dim]


class Attention(nn.Module):
    def __init__(self, config: LMConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer, self.operator = config, layer, config.operator(layer)
        self.split = [config.heads, config.key_heads, config.key_heads]
        self.qkv = nn.Linear(config.width, sum(self.split) * config.head_dim, bias=False)
        self.out = nn.Linear(config.heads * config.head_dim, config.width, bias=False)
        nn.init.zeros_(self.out.weight)
        self.gain = nn.Parameter(torch.full((config.heads,), 2.0)) if config.qk_norm else None
        self.shift = nn.Parameter(torch.linspace(0, 1, config.key_heads)) if config.key_shift else None

    def reach(self) -> Tensor:
        """By key head, the most that a logit can change when the key moves a distance of 1. QK-norm bounds it."""
        if self.gain is None:
            return self.out.weight.new_full((self.config.key_heads,), torch.inf, dtype=torch.float32)
        return self.gain.detach().float().abs().view(self.config.key_heads, -1).amax(1) * ROUNDING

    def eviction_bound(self, max_length: int) -> float:
        """The history beyond which any key is dead to any query that this layer could ever make."""
        if self.operator != "selective":
            return math.inf
        gap = 2 * math.sqrt(self.config.head_dim) * self.reach().max().item()  # keys have a norm of √head_dim
        return gap + margin(max_length, self.out.weight.dtype)

    def heads(self, qkv: Tensor, last_key: Tensor | None, turn: Rotation | None) -> tuple[Tensor, ...]:
        """From the projection [batch, length, features]: q, k and v [batch, length, heads, head_dim], and a last key.

        A last key [batch, 1, kv_heads, head_dim] is what key shift carries from one call to the next.
        """
        size, eps = [self.config.head_dim], self.config.norm_eps
        q, k, v = qkv.unflatten(-1, (-1, *size)).split(self.split, 2)
        before, last_key = torch.zeros_like(k[:, :1]) if last_key is None else last_key, k[:, -1:]
        with torch.autocast(qkv.device.type, enabled=False):  # or the norms would widen q and k to float32
            if self.shift is not None:
                k = torch.lerp(k, torch.cat([before, k[:, :-1]], 1), self.shift.to(k.dtype)[:, None])
            if self.gain is not None:
                q, k = rms_norm(q, size, eps=eps) * self.gain.to(q.dtype)[:, None], rms_norm(k, size, eps=eps)
            if turn:
                cos, sin = (part.to(q.dtype).unsqueeze(-2) for part in turn)
                q, k = (part * cos + part.roll(size[0] // 2, -1) * sin for part in (q, k))
        return q, k, v, last_key


def rotation(positions: Tensor, config: LMConfig) -> Rotation | None:
    """RoPE that pairs channel m with channel m + head_dim / 2, if the model has it."""
    if config.positions != "rope":
        return None
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    angles = positions[..., None] * config.rope_theta**-exponents
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
