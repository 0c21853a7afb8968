"""The shape of a language model."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from heedful.kernels.inputs import MAX_HEAD_DIM
from heedful.model.config import Config, Size

Operator = Literal["selective", "dilution", "softmax"]
Activation = Literal["swiglu", "gelu", "gelu_tanh"]


class RopeScaling(Config):
    """Slower rotation, for a context `factor` times the original. Only "linear" slows every pair of channels."""

    kind: Literal["linear", "llama3", "yarn"]
    factor: PositiveFloat
    original_context: PositiveInt = 1
    fewest_turns: PositiveFloat = 1.0  # in the original context: a pair with fewer is slowed in full
    most_turns: PositiveFloat = 32.0  # a pair with more is left alone
    whole_pairs: bool = True  # whether YaRN's blend starts and ends at a pair
    gain: PositiveFloat = 1.0  # of both q and k


class SelectorConfig(Config):
    """The head that votes in each layer of a converted model."""

    size: int = Field(default=16, ge=1, le=MAX_HEAD_DIM)  # of its queries and keys
    hidden: int = Field(default=64, ge=1, le=1024)  # units that make a key's rate
    cutoff: PositiveFloat = 10.0  # a key has no weight once its F is above this


class LMConfig(Config):
    vocab_size: int = Field(ge=1, le=2**24)  # ids pass through float32
    layers: int = Field(ge=1, le=1024)
    width: Size
    hidden: Size  # of the MLP
    heads: Size
    kv_heads: PositiveInt | None = None  # fewer than `heads` groups the queries
    head_dim: int = Field(default=64, ge=2, le=MAX_HEAD_DIM, multiple_of=2)
    operators: tuple[Operator, ...] = Field(default=("selective",), min_length=1)  # by layer; a shorter pattern repeats
    selector: SelectorConfig | None = None  # votes in head 0's place
    positions: Literal["none", "rope", "learned"] = "none"
    rope_theta: PositiveFloat = 500_000.0
    rope_layers: tuple[bool, ...] = Field(default=(True,), min_length=1)  # by layer, repeating likewise
    rope_scaling: RopeScaling | None = None
    qk_norm: bool = True  # with a gain for each query head; it bounds the logits tightly, so keys are evicted early
    channel_norm: bool = False  # Qwen3's QK-norm, with gains for each channel
    key_shift: bool = True  # each head blends the previous token's key into its own
    norm_eps: PositiveFloat = 1e-6
    norm: Literal["rms", "layer"] = "rms"
    embedding_norm: bool = True
    mlp: Activation = "swiglu"
    biases: tuple[Literal["norm", "qkv", "out", "mlp"], ...] = ()
    tied: bool = True  # whether the embedding is also the output head
    context: PositiveInt  # the training length, and the rows of a learned table of positions
    max_context: PositiveInt | None = None  # beyond it the model's results are not defined
    bos: bool | NonNegativeInt = True  # what starts a prompt: the tokenizer's BOS, nothing, or this id
    end_tokens: tuple[NonNegativeInt, ...] = ()  # beside the tokenizer's EOS

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.heads % self.key_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if len(self.operators) > self.layers:
            raise ValueError(f"operators names {len(self.operators)} layers, but there are {self.layers}")
        if self.selector and set(self.operators) != {"selective"}:
            raise ValueError("with a selector, every layer must be selective")
        if self.qk_norm and self.channel_norm:
            raise ValueError("qk_norm and channel_norm are two kinds of one thing: choose one")
        if "norm" in self.biases and self.norm == "rms":
            raise ValueError('biases names "norm", but an RMSNorm has none')
        if not isinstance(self.bos, bool) and self.bos >= self.vocab_size:
            raise ValueError(f"bos is {self.bos}, but the last token is {self.vocab_size - 1}")
        return self

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def entry_share(self) -> float:
        """The bytes of a converted model's cache entry, over those of its key and value alone, in 16 bits."""
        kv = 2 * 2 * self.key_heads * self.head_dim
        return (kv + 2 * self.selector.size + 12) / kv if self.selector else 1.0  # 12: the history and the position

    def operator(self, layer: int) -> Operator:
        return self.operators[layer % len(self.operators)]

    def rotates(self, layer: int) -> bool:
        return self.positions == "rope" and self.rope_layers[layer % len(self.rope_layers)]
