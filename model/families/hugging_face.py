"""What Hugging Face's language models share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ConfigDict, Field
from torch import Tensor

from heedful.model.checkpoint import read_json
from heedful.model.config import Nullable
from heedful.model.errors import InputError
from heedful.model.families.family import Family, Parts, rename, require
from heedful.model.text.tokenizer import Tokenizer

NEUTRAL: dict[str, list[Any]] = {  # fields that change the results, each with the values that don't
    "quantization_config": [],
    "attn_logit_softcapping": [],
    "final_logit_softcapping": [],
    "attention_chunk_size": [],
    "pruned_heads": [{}],
    "is_causal": [True],
    "add_cross_attention": [False],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}
HEAD = "lm_head.weight"


class Fields(Nullable):
    """Some of a config's fields. The others, and those that are null, are passed over, as transformers does."""

    model_config = ConfigDict(extra="ignore")


class Common(Fields):
    architectures: tuple[str, ...] = ()
    auto_map: dict[str, Any] = Field(default_factory=dict)
    eos_token_id: int | tuple[int, ...] = ()


class HuggingFace(Family):
    def __init__(self, header: dict[str, Any]) -> None:
        for field, values in NEUTRAL.items():
            require(field, header.get(field), *values, None)
        self._common = Common.parse(header)
        for name in self._common.architectures:
            if not name.endswith(("ForCausalLM", "LMHeadModel", "Model")):
                raise InputError(f"config.json's architectures names {name}, which does not predict the next token")
        if self._common.auto_map.keys() & {"AutoModel", "AutoModelForCausalLM"}:
            raise InputError("config.json's auto_map asks for the model's own code, and no such code is ever run")

    def prompting(self, folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
        generation = Common.parse(read_json(folder / "generation_config.json", {}))
        ends = generation.eos_token_id if "eos_token_id" in generation.model_fields_set else self._common.eos_token_id
        real = [token for token in ([ends] if isinstance(ends, int) else ends) if 0 <= token < self.config.vocab_size]
        return {"bos": tokenizer.adds_bos, "end_tokens": real}

    def renamed(self, stored: dict[str, Tensor], names: Mapping[str, Sequence[str]]) -> Parts:
        """A tied head may be stored under either name, or under both."""
        embedding = names["embedding"][0] + ".weight"
        if not self.config.tied:
            names = {**names, "output": ["lm_head"]}
        elif (head := stored.pop(HEAD, None)) is not None and not torch.equal(stored.setdefault(embedding, head), head):
            raise InputError(f"config.json's tie_word_embeddings is true, but {HEAD} is not the embedding")
        return rename(stored, names, self.config.layers)
