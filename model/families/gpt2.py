"""Hugging Face's GPT-2."""

from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from heedful.model.families.family import Parts, read_shards, require
from heedful.model.families.hugging_face import Fields, HuggingFace
from heedful.model.lm_config import LMConfig

NAMES = {
    "embedding": ["wte"],
    "position_table": ["wpe"],
    "blocks.#.attention_norm": ["h.#.ln_1"],
    "blocks.#.attention.qkv": ["h.#.attn.c_attn"],
    "blocks.#.attention.out": ["h.#.attn.c_proj"],
    "blocks.#.mlp_norm": ["h.#.ln_2"],
    "blocks.#.up": ["h.#.mlp.c_fc"],
    "blocks.#.down": ["h.#.mlp.c_proj"],
    "final_norm": ["ln_f"],
}
SHAPE: dict[str, Any] = {
    "norm": "layer",
    "biases": ("norm", "qkv", "out", "mlp"),
    "embedding_norm": False,
    "qk_norm": False,
    "key_shift": False,
}
ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
SYNONYMS = {  # transformers takes other families' names too
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
}


class GPT2Fields(Fields):
    vocab_size: PositiveInt = 50_257
    n_positions: PositiveInt = 1024
    n_embd: PositiveInt = 768
    n_layer: PositiveInt = 12
    n_head: PositiveInt = 12
    n_inner: PositiveInt | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: PositiveFloat = 1e-5
    tie_word_embeddings: bool = True


class GPT2(HuggingFace):
    def __init__(self, header: dict[str, Any]) -> None:
        super().__init__(header)
        given = GPT2Fields.parse(header | {own: header[other] for other, own in SYNONYMS.items() if other in header})
        require("activation_function", given.activation_function, *ACTIVATIONS)
        fields = SHAPE | {
            "vocab_size": given.vocab_size,
            "layers": given.n_layer,
            "width": given.n_embd,
            "hidden": given.n_inner or 4 * given.n_embd,
            "heads": given.n_head,
            "head_dim": given.n_embd // given.n_head,
            "operators": ["softmax"],
            "positions": "learned",
            "norm_eps": given.layer_norm_epsilon,
            "mlp": ACTIVATIONS[given.activation_function],
            "tied": given.tie_word_embeddings,
            "context": given.n_positions,
        }
        self.config = LMConfig.parse(fields)

    def weights(self, folder: Path) -> Parts:
        """The blocks' matrices are stored transposed, and older files hold the causal mask too."""
        stored = {
            name.removeprefix("transformer."): tensor.mT if ".c_" in name and tensor.ndim == 2 else tensor
            for name, tensor in read_shards(folder).items()
            if not name.endswith((".attn.bias", ".attn.masked_bias"))
        }
        return self.renamed(stored, NAMES)
