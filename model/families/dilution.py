"""`dilution-attention/1`, the format of Royer Research Labs' dilution models and of their selective study."""

from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from heedful.model.config import Config
from heedful.model.errors import InputError
from heedful.model.families import gpt2
from heedful.model.families.family import Family, Parts, read_shards, rename, require
from heedful.model.lm_config import LMConfig, Operator
from heedful.model.text.tokenizer import Tokenizer
from heedful.model.text.tokenizer_files import open_tokenizer

GPT2_TOKENIZER, GPT2_TOKENS, GPT2_PADDED = "openai-community/gpt2", 50_257, 50_304
END_OF_TEXT = GPT2_TOKENS - 1
SWIGLU = {"blocks.#.up": ["h.#.mlp.gate_proj", "h.#.mlp.up_proj"], "blocks.#.down": ["h.#.mlp.down_proj"]}


class Fields(Config):
    """The format's `model_config`, without its ablations."""

    vocab_size: PositiveInt = GPT2_PADDED
    n_layers: PositiveInt = 12
    d_model: PositiveInt = 512
    n_heads: PositiveInt = 8
    context_length: PositiveInt = 1024
    dropout: float = 0.0
    bias: bool = False
    attention: str = "dilution"
    layer_attention: tuple[str, ...] | None = None
    mlp: Literal["swiglu", "gelu"] = "swiglu"
    ffn_hidden: PositiveInt | None = None
    positional: Literal["learned", "none", "rope", "rope_alt"] = "learned"
    rope_theta: PositiveFloat = 10_000.0
    bid: Any = "softmax"
    share_cumsum: Any = True


class DilutionAttention(Family):
    FORMAT = "dilution-attention/1"

    def __init__(self, header: dict[str, Any]) -> None:
        if "model_config" not in header:
            raise InputError("config.json lacks model_config")
        given = Fields.parse(header["model_config"])
        operators = (given.attention,) if given.layer_attention is None else given.layer_attention
        require("bid", given.bid, "softmax")
        require("share_cumsum", given.share_cumsum, True)
        for operator in operators:
            require("layer_attention" if given.layer_attention else "attention", operator, *get_args(Operator))
        if given.layer_attention is not None and len(operators) != given.n_layers:
            raise InputError(f"layer_attention names {len(operators)} layers, but n_layers is {given.n_layers}")
        if given.d_model % given.n_heads:
            raise InputError(f"d_model ({given.d_model}) must be a multiple of n_heads ({given.n_heads})")
        self._is_gpt2 = given.vocab_size in (GPT2_TOKENS, GPT2_PADDED)
        fields = gpt2.SHAPE | {
            "vocab_size": given.vocab_size,
            "layers": given.n_layers,
            "width": given.d_model,
            "hidden": given.ffn_hidden or (8 * given.d_model // 3 if given.mlp == "swiglu" else 4 * given.d_model),
            "heads": given.n_heads,
            "head_dim": given.d_model // given.n_heads,
            "operators": operators,
            "positions": given.positional.removesuffix("_alt"),
            "rope_theta": given.rope_theta,
            "rope_layers": (True, False) if given.positional == "rope_alt" else (True,),
            "norm_eps": 1e-5,
            "mlp": given.mlp,
            "biases": gpt2.SHAPE["biases"] if given.bias else (),
            "context": given.context_length,
            "bos": END_OF_TEXT if self._is_gpt2 and "selective" in operators else False,  # as their recipes train
            "end_tokens": [END_OF_TEXT] if self._is_gpt2 else [],
        }
        self.config = LMConfig.parse(fields)

    def weights(self, folder: Path) -> Parts:
        stored = {name.removeprefix("transformer."): tensor for name, tensor in read_shards(folder).items()}
        names = gpt2.NAMES | (SWIGLU if self.config.mlp == "swiglu" else {})
        if self.config.positions != "learned":
            del names["position_table"]
        return rename(stored, names, self.config.layers)

    def arrange(self, name: str, weight: Tensor) -> Tensor:
        """They rotate neighbouring channels. Putting the even ones first, in both q and k, changes no logit."""
        if ".qkv." in name and self.config.rotates(int(name.split(".")[1])):
            qk = weight[: 2 * self.config.width]
            qk.copy_(qk.unflatten(0, (-1, self.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2).clone())
        return weight

    def tokenizer(self, folder: Path) -> Tokenizer:
        own = super().tokenizer(folder)
        if own.reads_text or not self._is_gpt2:
            return own
        try:
            return open_tokenizer(GPT2_TOKENIZER)
        except InputError as error:
            return Tokenizer.absent(GPT2_TOKENS, f"GPT-2's tokenizer could not be fetched ({error})")
