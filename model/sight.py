"""What an observer of a language model is shown."""

from dataclasses import dataclass

from torch import Tensor

from heedful.kernels.dilution.chunked import shares
from heedful.kernels.dilution.reference import EPS
from heedful.kernels.inputs import starting_history, sum_dtype
from heedful.kernels.selective.chunked import penalties
from heedful.kernels.softmax import causal_logits
from heedful.model.lm_config import Operator


@dataclass(frozen=True)
class Sight:
    """Exactly what one layer's operator was given, from which its weights can be worked out again."""

    layer: int
    operator: Operator
    q: Tensor  # [batch, heads, queries, head_dim]
    k: Tensor  # [batch, kv_heads, keys, head_dim]: the cached keys, then one per query
    v: Tensor  # like k
    history: Tensor | None  # of the cached keys, before these queries
    positions: Tensor  # [keys]

    def weights(self) -> Tensor:
        """[batch, heads, queries, keys] in float32. It holds the whole matrix, so it suits a few queries."""
        q, k = self.q.to(sum_dtype(self.q)), self.k.to(sum_dtype(self.q))
        scale = q.shape[3] ** -0.5
        if self.operator == "softmax":
            return causal_logits(q, k, scale).softmax(-1)
        history = starting_history(self.history, q, k, per_head=self.operator == "dilution")
        if self.operator == "selective":
            return (causal_logits(q, k, scale) - penalties(q, k, history, scale)[0]).softmax(-1)
        share = shares(q, k, history, scale)[0]
        return share / (share.sum(-1, keepdim=True) + EPS)
