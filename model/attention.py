"""A language model's attention layer: its weights, and how they make q, k and v."""

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from heedful.model.lm_config import LMConfig
from heedful.model.rope import Rotation, rotate
from heedful.model.selector import Selector

Norm = nn.RMSNorm | nn.LayerNorm


class Attention(nn.Module):
    def __init__(self, config: LMConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer, self.operator = config, layer, config.operator(layer)
        self.rotates = config.rotates(layer)
        self.split = [config.heads, config.key_heads, config.key_heads]
        self.qkv = nn.Linear(config.width, sum(self.split) * config.head_dim, bias="qkv" in config.biases)
        self.out = nn.Linear(config.heads * config.head_dim, config.width, bias="out" in config.biases)
        nn.init.zeros_(self.out.weight)
        self.gain = nn.Parameter(torch.full((config.heads,), 2.0)) if config.qk_norm else None
        self.shift = nn.Parameter(torch.linspace(0, 1, config.key_heads)) if config.key_shift else None
        self.q_gain = nn.Parameter(torch.ones(config.head_dim)) if config.channel_norm else None
        self.k_gain = nn.Parameter(torch.ones(config.head_dim)) if config.channel_norm else None
        self.selector = Selector(config.width, config.selector, config.norm_eps) if config.selector else None

    @property
    def cutoff(self) -> float | None:
        return None if self.config.selector is None else self.config.selector.cutoff

    def heads(self, qkv: Tensor, last_key: Tensor | None, turn: Rotation | None) -> tuple[Tensor, ...]:
        """From the projection [batch, length, features]: q, k and v [batch, length, heads, head_dim], and a last key.

        A last key [batch, 1, kv_heads, head_dim] is what key shift carries from one call to the next.
        """
        joined, turn = qkv.view(*qkv.shape[:2], -1, self.config.head_dim), turn if self.rotates else None
        q, k, v = joined.split_with_sizes(self.split, 2)
        before, last_key = last_key, k[:, -1:]
        if self.config.key_shift or self.config.qk_norm or self.config.channel_norm:
            with torch.autocast(qkv.device.type, enabled=False):  # or the norms would widen q and k to float32
                q, k = self._normed(q, self._shifted(k, before))
            if turn:
                q, k = rotate(q, turn), rotate(k, turn)
        elif turn:  # q and k still lie side by side, which halves the calls
            q, k = rotate(joined.narrow(2, 0, sum(self.split[:2])), turn).split_with_sizes(self.split[:2], 2)
        return q, k, v, last_key

    def _shifted(self, k: Tensor, before: Tensor | None) -> Tensor:
        if self.shift is None:
            return k
        before = torch.zeros_like(k[:, :1]) if before is None else before
        return torch.lerp(k, torch.cat([before, k[:, :-1]], 1), self.shift.to(k.dtype)[:, None])

    def _normed(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        size, eps = [self.config.head_dim], self.config.norm_eps
        if self.gain is not None:
            return rms_norm(q, size, eps=eps) * self.gain.to(q.dtype)[:, None], rms_norm(k, size, eps=eps)
        if self.q_gain is not None and self.k_gain is not None:
            return rms_norm(q, size, self.q_gain.to(q.dtype), eps), rms_norm(k, size, self.k_gain.to(k.dtype), eps)
        return q, k
