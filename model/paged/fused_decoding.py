"""A decode step on the Triton kernels: seven launches a layer, and eight for dilution."""

import torch
from torch import Tensor, nn

from heedful.kernels.decode import append, attention, small, voting
from heedful.model.attention import Attention, Norm
from heedful.model.lm import LanguageModel
from heedful.model.lm_config import Activation
from heedful.model.paged.ballots import Ballots
from heedful.model.paged.pool import Pool
from heedful.model.paged.wide_steps import WideStep
from heedful.model.rope import rotation

MOST_FUSED = 32  # rows, past which reading the weights again for each 16 costs more than separate kernels


class FusedDecode(WideStep):
    def __init__(self, pool: Pool, rows: Tensor, positions: Tensor, watched: Tensor) -> None:
        self._pool, self._eps, self._rotation = pool, pool.config.norm_eps, rotation(positions, pool.config)
        sizes = (positions + 1 - pool.evicted.index_select(1, rows)).contiguous()
        self.positions, self._batch = positions, attention.Batch(pool.table, rows, positions, sizes, watched)
        self._ballots = Ballots(pool, rows)

    def project(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if len(x) > MOST_FUSED:
            return super().project(x, weight, bias, norm=norm, activation=activation, residual=residual)
        return small.project(x, weight, bias, self._norm(norm) if norm else None, activation, residual)

    def attend(self, layer: Attention, qkv: Tensor, ballot: Tensor | None = None) -> Tensor:
        pool, where = self._pool, (self._pool.storage, self._batch, layer.layer)
        weights = append.HeadWeights(layer.shift, layer.gain, layer.q_gain, layer.k_gain)
        q = append.append(qkv, weights, self._rotation if layer.rotates else None, self._eps, pool.last_keys, *where)
        operator, bound = self._ballots.add(layer, q, ballot)
        return attention.attend(operator, q, *where, min(bound, 3e38)).flatten(1)

    def vote(self) -> None:
        if self._ballots:
            voting.vote(*self._ballots.read(), self._pool.storage, self._batch)

    def logits(self, model: LanguageModel, x: Tensor) -> Tensor:
        return small.project(x, model.head, None, self._norm(model.final_norm), None, None, torch.float32)

    def _norm(self, norm: Norm) -> small.Norm:
        if isinstance(norm, nn.LayerNorm):
            return small.Norm("layer", norm.weight, norm.bias, self._eps)
        return small.Norm("rms", norm.weight, None, self._eps)
