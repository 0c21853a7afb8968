"""A language model's attention layer: projections, positions, the cache, and one of three operators."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from heedful.kernels.dilution.op import dilution_attention
from heedful.kernels.selective.bound import margin
from heedful.kernels.selective.op import selective
from heedful.kernels.softmax import softmax_attention
from heedful.model.cache import Cache
from heedful.model.lm_config import LMConfig
from heedful.model.sight import Sight

ROUNDING = 1.02  # how far 16-bit arithmetic can stretch a product of two normalised vectors


@dataclass(frozen=True)
class Pass:
    """What the layers share during one call of the model."""

    positions: Tensor  # [length]
    rotation: tuple[Tensor, Tensor] | None  # RoPE's cosines and signed sines, each [length, head_dim]
    cache: Cache | None
    observer: Callable[[Sight], None] | None
    memory: list[Tensor] | None  # gains each selective layer's memory loss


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

    def eviction_bound(self, max_length: int) -> float:
        """The history beyond which a key is dead to any query that this layer could ever make."""
        if self.operator != "selective" or self.gain is None:
            return math.inf
        gap = 2 * math.sqrt(self.config.head_dim) * self.gain.abs().max().item() * ROUNDING
        return gap + margin(max_length, self.gain.dtype)

    def forward(self, x: Tensor, step: Pass) -> Tensor:
        """[batch, length, width] to the same."""
        q, k, v = self._project(x, step)
        cache = step.cache.layers[self.layer] if step.cache else None
        history, positions = None, step.positions
        if cache:
            k, v = cache.append(k, v, positions)
            history, positions = cache.history, cache.positions
        if step.observer:
            step.observer(Sight(self.layer, self.operator, q, k, v, history, positions))

        if self.operator == "selective":
            length, measure = q.shape[2], step.memory is not None
            # For one query, finding the dead keys costs as much as attending to them.
            y, history, held = selective(q, k, v, history, skip=length > 1, keep=cache is not None, measure=measure)
            if step.memory is not None:
                step.memory.append(held.mean() / (length * (length + 1) / 2))
        elif self.operator == "dilution":
            y, history = dilution_attention(q, k, v, history=history, return_history=True)
        else:
            y = softmax_attention(q, k, v)

        if cache:
            cache.history = history
        out: Tensor = self.out(y.transpose(1, 2).flatten(2))
        return out

    def _project(self, x: Tensor, step: Pass) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as [batch, heads, length, head_dim], laid out token by token."""
        size, eps = [self.config.head_dim], self.config.norm_eps
        q, k, v = self.qkv(x).unflatten(-1, (-1, *size)).split(self.split, 2)
        with torch.autocast(x.device.type, enabled=False):  # or the norms would widen q and k to float32
            if self.shift is not None:
                k = torch.lerp(k, self._previous_keys(k, step), self.shift.to(k.dtype)[:, None])
            if self.gain is not None:
                q, k = rms_norm(q, size, eps=eps) * self.gain.to(q.dtype)[:, None], rms_norm(k, size, eps=eps)
            if step.rotation:
                cos, sin = (part.to(q.dtype)[:, None] for part in step.rotation)
                q, k = (part * cos + part.roll(size[0] // 2, -1) * sin for part in (q, k))
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def _previous_keys(self, k: Tensor, step: Pass) -> Tensor:
        cache = step.cache.layers[self.layer] if step.cache else None
        before = cache.last_key if cache and cache.last_key is not None else torch.zeros_like(k[:, :1])
        if cache:
            cache.last_key = k[:, -1:].clone()
        return torch.cat([before, k[:, :-1]], 1)


def rotation(positions: Tensor, config: LMConfig) -> tuple[Tensor, Tensor]:
    """RoPE that pairs channel m with channel m + head_dim / 2."""
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    angles = positions[:, None] * config.rope_theta**-exponents
    return angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
