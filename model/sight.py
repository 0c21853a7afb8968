"""What an observer of a language model is shown."""

from dataclasses import dataclass

from torch import Tensor

from heedful.model.lm_config import Operator


@dataclass(frozen=True)
class Sight:
    """What one layer's operator was given."""

    operator: Operator
    q: Tensor  # [batch, heads, queries, head_dim]
    k: Tensor  # [batch, kv_heads, keys, head_dim]: any cached keys, then one per query
    v: Tensor  # like k
    selector: tuple[Tensor, Tensor] | None = None  # a converted model's: [batch, queries, size], [batch, keys, size]
