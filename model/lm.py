"""The decoder-only language model: one class for training, prefill and decoding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from heedful.kernels.linear import linear
from heedful.model import adapter
from heedful.model.attention import Attention, Norm
from heedful.model.base import Model
from heedful.model.bounds import eviction_bound, reach
from heedful.model.cache import Cache
from heedful.model.checkpoint import Checkpoint
from heedful.model.errors import InputError
from heedful.model.lm_config import LMConfig, SelectorConfig
from heedful.model.rope import rotation
from heedful.model.selector import Selector
from heedful.model.sight import Sight
from heedful.model.steps import Pass, Step
from heedful.model.text.tokenizer import Tokenizer


class Block(nn.Module):
    def __init__(self, config: LMConfig, layer: int) -> None:
        super().__init__()
        self.activation, bias = config.mlp, "mlp" in config.biases
        self.attention_norm = new_norm(config)
        self.attention = Attention(config, layer)
        self.mlp_norm = new_norm(config)
        self.up = nn.Linear(config.width, (2 if config.mlp == "swiglu" else 1) * config.hidden, bias=bias)
        self.down = nn.Linear(config.hidden, config.width, bias=bias)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        qkv, out, up, down = self.attention.qkv, self.attention.out, self.up, self.down
        projected = [step.project(x, qkv.weight, qkv.bias, norm=self.attention_norm)]
        if selector := self.attention.selector:
            seen = x.detach().to(selector.norm.weight.dtype)  # a selector learns from its own votes alone
            projected.append(step.project(seen, selector.ballot.weight, selector.ballot.bias, norm=selector.norm))
        y = step.attend(self.attention, *projected)
        x = step.project(y, out.weight, out.bias, residual=x)
        y = step.project(x, up.weight, up.bias, norm=self.mlp_norm, activation=self.activation)
        return step.project(y, down.weight, down.bias, residual=x)


def new_norm(config: LMConfig) -> Norm:
    if config.norm == "layer":
        return nn.LayerNorm(config.width, config.norm_eps, bias="norm" in config.biases)
    return nn.RMSNorm(config.width, config.norm_eps)


class LanguageModel(Model):
    kind = "language model"
    cuda_dtype = torch.bfloat16
    config: LMConfig
    origin: adapter.Origin | None = None  # of the weights but the selectors', if they were loaded

    def __init__(self, config: LMConfig, tokenizer: Tokenizer) -> None:
        super().__init__()
        if len(tokenizer) > config.vocab_size:
            raise InputError(f"the tokenizer has {len(tokenizer)} tokens, but vocab_size is {config.vocab_size}")
        self.config, self.tokenizer = config, tokenizer
        self.bos = tokenizer.bos if config.bos is True else None if config.bos is False else config.bos
        self.end_tokens = frozenset(token for token in (*config.end_tokens, tokenizer.eos) if token is not None)
        limits = config.max_context, config.context if config.positions == "learned" else None
        self.max_context = min(filter(None, limits), default=None)

        self.embedding = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=0.03)
        self.position_table = nn.Embedding(config.context, config.width) if config.positions == "learned" else None
        if self.position_table:
            nn.init.normal_(self.position_table.weight, std=0.01)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.final_norm = new_norm(config)
        self.output = None if config.tied else nn.Linear(config.width, config.vocab_size, bias=False)

    def to_checkpoint(self) -> Checkpoint:
        """Of a converted model, the adapter."""
        if self.config.selector and self.origin:
            config = adapter.AdapterConfig(base=self.origin, selector=self.config.selector)
            weights = {name: weight.bfloat16() for name, weight in self.selectors().state_dict().items()}
            return Checkpoint(adapter.KIND, config.model_dump(mode="json"), weights)
        file, settings = self.tokenizer.file or None, self.tokenizer.settings
        return replace(super().to_checkpoint(), tokenizer=file, tokenizer_settings=settings)

    def add_selectors(self, selector: SelectorConfig) -> nn.ModuleList:
        """Make every layer selective, with a new float32 selector, and return those."""
        if set(self.config.operators) != {"softmax"}:
            raise InputError("only a model whose layers all have softmax attention can be converted")
        self.config = self.config.model_copy(update={"operators": ("selective",), "selector": selector})
        for block in self._blocks():
            layer, new = block.attention, Selector(self.config.width, selector, self.config.norm_eps)
            layer.config, layer.operator, layer.selector = self.config, "selective", new.to(self.device)
        return self.selectors()

    def selectors(self) -> nn.ModuleList:
        """By layer. It is empty unless the model is a converted one."""
        return nn.ModuleList(block.attention.selector for block in self._blocks() if block.attention.selector)

    @property
    def head(self) -> Tensor:
        """The output matrix [vocabulary, width]."""
        return (self.output or self.embedding).weight

    def encode(self, text: str) -> list[int]:
        """A prompt's tokens: the model's BOS if it has one, once, and then the text."""
        ids = self.tokenizer.encode_prompt(text)
        return ids if self.bos is None or ids[:1] == [self.bos] else [self.bos, *ids]

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> list[int]:
        """The prompt for the next turn after messages of a "role" and a "content". The template writes any BOS."""
        return self.tokenizer.encode_chat(messages, **variables)

    def eviction_bounds(self, max_length: int) -> list[float]:
        """By layer, the history at which a key is dead for good. Infinite where no key ever is."""
        return [eviction_bound(block.attention, block.attention_norm, max_length) for block in self._blocks()]

    def reaches(self) -> Tensor:
        """[layers, kv_heads]: the most that a selective logit can change when the key moves a distance of 1."""
        return torch.stack([reach(block.attention, block.attention_norm) for block in self._blocks()])

    def new_cache(self, max_length: int) -> Cache:
        """An empty cache for up to `max_length` tokens. It takes memory only as it fills."""
        return Cache(self.eviction_bounds(max_length), max_length)

    def forward(self, input_ids: Tensor, cache: Cache | None = None) -> Tensor:
        """Logits [batch, length, vocabulary] for input_ids [batch, length], which continue `cache` if given."""
        if input_ids.ndim != 2 or input_ids.numel() == 0 or input_ids.dtype not in (torch.int32, torch.int64):
            raise InputError(f"input_ids must be integers [batch, length]; got {input_ids.dtype} {[*input_ids.shape]}")
        if ((input_ids < 0) | (input_ids >= self.config.vocab_size)).any():  # on a GPU it would end the process
            raise InputError(f"input_ids must lie between 0 and {self.config.vocab_size - 1}")
        return self.logits(self.features(input_ids.to(self.device), cache))

    def features(
        self,
        input_ids: Tensor,
        cache: Cache | None = None,
        *,
        observer: Callable[[Sight], None] | None = None,
        memory: list[Tensor] | None = None,
        skip: bool = True,
    ) -> Tensor:
        """The last layer's states [batch, length, width], for ids that are known to be valid.

        `observer` is shown what each layer attends with. `memory` gains each selective layer's memory loss.
        Without `skip`, selective layers attend to dead keys too.
        """
        start = cache.length if cache else 0
        stop = start + input_ids.shape[1]
        if cache and stop > cache.max_length:
            raise InputError(f"the cache was made for {cache.max_length} tokens, and this would make {stop}")
        caches = cache.layers if cache else None
        step = self.new_pass(start, stop, caches=caches, observer=observer, memory=memory, skip=skip)
        x = self.run_layers(self.embed(input_ids, step), step)
        if cache:
            cache.length = stop
        return x

    def new_pass(self, start: int, stop: int, **fields: Any) -> Pass:
        """The step for the positions from `start` to `stop`."""
        if self.max_context and stop > self.max_context:
            raise InputError(f"{stop} tokens are over this model's own limit of {self.max_context}")
        positions = torch.arange(start, stop, device=self.device)
        return Pass(positions, rotation(positions, self.config), **fields)

    def embed(self, input_ids: Tensor, step: Step) -> Tensor:
        x: Tensor = self.embedding(input_ids)
        if self.position_table:
            x = x + self.position_table(step.positions)
        return rms_norm(x, [self.config.width], eps=self.config.norm_eps) if self.config.embedding_norm else x

    def run_layers(self, x: Tensor, step: Step, layers: range | None = None) -> Tensor:
        for layer in range(self.config.layers) if layers is None else layers:
            x = self.blocks[layer](x, step)
        return x

    def logits(self, features: Tensor) -> Tensor:
        """[..., width] to [..., vocabulary]."""
        return linear(self.final_norm(features), self.head)

    def _blocks(self) -> Sequence[Block]:
        return cast(Sequence[Block], self.blocks)
