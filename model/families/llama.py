"""Hugging Face's Llama, and Mistral, Qwen2 and Qwen3, which differ from it in a few fields."""

import math
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt

from heedful.model.errors import InputError
from heedful.model.families.family import Parts, read_shards, require
from heedful.model.families.hugging_face import Fields, HuggingFace
from heedful.model.lm_config import LMConfig

NAMES = {
    "embedding": ["embed_tokens"],
    "blocks.#.attention_norm": ["layers.#.input_layernorm"],
    "blocks.#.attention.qkv": [f"layers.#.self_attn.{part}_proj" for part in "qkv"],
    "blocks.#.attention.out": ["layers.#.self_attn.o_proj"],
    "blocks.#.mlp_norm": ["layers.#.post_attention_layernorm"],
    "blocks.#.up": ["layers.#.mlp.gate_proj", "layers.#.mlp.up_proj"],
    "blocks.#.down": ["layers.#.mlp.down_proj"],
    "final_norm": ["norm"],
}
CHANNEL_NORMS = {f"blocks.#.attention.{part}_gain": [f"layers.#.self_attn.{part}_norm"] for part in "qk"}
QWEN = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}
DEFAULTS: dict[str, dict[str, Any]] = {  # where transformers' differ from Llama's
    "mistral": {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": QWEN,
    "qwen3": QWEN | {"head_dim": 128},
}


class RopeFields(Fields):
    rope_type: str | None = None
    type: str = "default"  # the older name
    rope_theta: float | None = Field(default=None, gt=1)
    partial_rotary_factor: float = 1.0
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_slow: PositiveFloat = 1.0
    beta_fast: PositiveFloat = 32.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


class LlamaFields(Fields):
    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    max_position_embeddings: PositiveInt = 2048
    original_max_position_embeddings: PositiveInt | None = None  # it wins over the one among RoPE's fields
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = Field(default=10_000.0, gt=1)
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None


class Llama(HuggingFace):
    def __init__(self, header: dict[str, Any]) -> None:
        super().__init__(header)
        given = LlamaFields.parse(DEFAULTS.get(header["model_type"], {}) | header)
        require("hidden_act", given.hidden_act, "silu", "swish")
        rope_field = "rope_scaling" if header.get("rope_scaling") else "rope_parameters"
        rope = RopeFields.parse(header.get(rope_field) or {})
        scaling, length = _scaling(rope_field, rope, given)
        biases = ["qkv"] if given.model_type == "qwen2" else ["qkv", "out"] if given.attention_bias else []
        fields = {
            "vocab_size": given.vocab_size,
            "layers": given.num_hidden_layers,
            "width": given.hidden_size,
            "hidden": given.intermediate_size,
            "heads": given.num_attention_heads,
            "kv_heads": given.num_key_value_heads,
            "head_dim": given.head_dim or given.hidden_size // given.num_attention_heads,
            "operators": ["softmax"],
            "positions": "rope",
            "rope_theta": rope.rope_theta or given.rope_theta,
            "rope_scaling": scaling,
            "qk_norm": False,
            "channel_norm": given.model_type == "qwen3",
            "key_shift": False,
            "norm_eps": given.rms_norm_eps,
            "embedding_norm": False,
            "biases": biases + ["mlp"] * given.mlp_bias,
            "tied": given.tie_word_embeddings,
            "context": given.max_position_embeddings,
            "max_context": min(length, _window(given) or length),
        }
        self.config = LMConfig.parse(fields)

    def weights(self, folder: Path) -> Parts:
        stored = {
            name.removeprefix("model."): tensor
            for name, tensor in read_shards(folder).items()
            if not name.endswith("rotary_emb.inv_freq")  # older files hold it
        }
        return self.renamed(stored, NAMES | CHANNEL_NORMS if self.config.channel_norm else NAMES)


def _window(given: LlamaFields) -> int | None:
    """The sliding window, if any layer has one. Up to that length it hides nothing, so it is the model's limit."""
    for kind in given.layer_types or ():
        require("layer_types", kind, "full_attention", "sliding_attention")
    if not given.model_type.startswith("qwen"):
        return given.sliding_window
    by_depth = given.max_window_layers < given.num_hidden_layers
    slides = "sliding_attention" in given.layer_types if given.layer_types else by_depth
    return given.sliding_window if given.use_sliding_window and slides else None


def _scaling(field: str, rope: RopeFields, given: LlamaFields) -> tuple[dict[str, Any] | None, int]:
    """The fields of a `RopeScaling`, and the context that it gives the model."""
    kind, length = rope.rope_type or rope.type, given.max_position_embeddings
    original = given.original_max_position_embeddings or rope.original_max_position_embeddings or length
    require(f"{field}.rope_type", kind, "default", "linear", "dynamic", "llama3", "yarn")
    require(f"{field}.partial_rotary_factor", rope.partial_rotary_factor, 1)
    if kind in ("default", "dynamic"):  # dynamic scaling begins only beyond `length`
        return None, length
    if rope.factor is None and kind != "yarn":
        raise InputError(f"config.json's {field} lacks a factor")
    factor = rope.factor or length / original
    scaling = {"kind": kind, "factor": factor, "original_context": original}
    if kind != "yarn":
        return scaling | {"fewest_turns": rope.low_freq_factor, "most_turns": rope.high_freq_factor}, length
    growth = 0.1 * math.log(max(factor, 1))
    above, below = (rope.mscale, rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else (1, 0)
    scaling |= {"fewest_turns": rope.beta_slow, "most_turns": rope.beta_fast, "whole_pairs": rope.truncate}
    scaling["gain"] = rope.attention_factor or (1 + above * growth) / (1 + below * growth)
    return scaling, max(length, int(original * factor))
