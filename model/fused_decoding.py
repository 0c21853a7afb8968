"""A decode step on the Triton kernels: seven launches a layer, and eight for dilution."""

import torch
from torch import Tensor, nn

from heedful.kernels.decode import attention, small
from heedful.model.attention import Attention, rotation
from heedful.model.lm import LanguageModel
from heedful.model.pool import Pool
from heedful.model.steps import Step


class FusedDecode(Step):
    def __init__(self, pool: Pool, rows: Tensor, positions: Tensor, watched: Tensor) -> None:
        self._pool, self._eps, self._rotation = pool, pool.config.norm_eps, rotation(positions, pool.config)
        sizes = (positions + 1 - pool.evicted.index_select(1, rows)).contiguous()
        self._batch = attention.Batch(pool.table, rows, positions, sizes, watched)

    def project(
        self,
        x: Tensor,
        weight: Tensor,
        *,
        norm: nn.RMSNorm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        return small.project(x, weight, norm.weight if norm else None, self._eps, gated, residual)

    def attend(self, layer: Attention, qkv: Tensor) -> Tensor:
        pool, where = self._pool, (self._pool.storage, self._batch, layer.layer)
        q = small.append(qkv, layer.shift, layer.gain, self._rotation, self._eps, pool.last_keys, *where)
        return attention.attend(layer.operator, q, *where, min(pool.bounds[layer.layer], 3e38)).flatten(1)

    def logits(self, model: LanguageModel, x: Tensor) -> Tensor:
        return small.project(x, model.embedding.weight, model.final_norm.weight, self._eps, False, None, torch.float32)
