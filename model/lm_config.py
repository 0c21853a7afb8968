"""The shape of a language model."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from heedful.kernels.inputs import MAX_HEAD_DIM
from heedful.model.config import Config

Operator = Literal["selective", "dilution", "softmax"]


class LMConfig(Config):
    vocab_size: int = Field(ge=1, le=2**24)  # ids pass through float32
    layers: PositiveInt
    width: PositiveInt
    hidden: PositiveInt  # of the SwiGLU
    heads: PositiveInt
    kv_heads: PositiveInt | None = None  # fewer than `heads` groups the queries
    head_dim: int = Field(default=64, ge=2, le=MAX_HEAD_DIM, multiple_of=2)
    operators: tuple[Operator, ...] = Field(default=("selective",), min_length=1)  # by layer; a shorter pattern repeats
    positions: Literal["none", "rope"] = "none"
    rope_theta: PositiveFloat = 500_000.0
    qk_norm: bool = True  # bounds the logits, without which no key can be evicted
    key_shift: bool = True  # each head blends the previous token's key into its own
    norm_eps: PositiveFloat = 1e-6
    context: PositiveInt  # the training length; not a limit

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.heads % self.key_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if len(self.operators) > self.layers:
            raise ValueError(f"operators names {len(self.operators)} layers, but there are {self.layers}")
        return self

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    def operator(self, layer: int) -> Operator:
        return self.operators[layer % len(self.operators)]
