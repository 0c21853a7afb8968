"""The decoder-only language model: one class for training, prefill and decoding."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from heedful.kernels.linear import linear
from heedful.model.attention import Attention, rotation
from heedful.model.base import Model
from heedful.model.cache import Cache
from heedful.model.checkpoint import Checkpoint
from heedful.model.errors import InputError
from heedful.model.lm_config import LMConfig
from heedful.model.sight import Sight
from heedful.model.steps import Pass, Step
from heedful.model.tokenizer import Tokenizer


class Block(nn.Module):
    def __init__(self, config: LMConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.attention = Attention(config, layer)
        self.mlp_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.up = nn.Linear(config.width, 2 * config.hidden, bias=False)
        self.down = nn.Linear(config.hidden, config.width, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        y = step.attend(self.attention, step.project(x, self.attention.qkv.weight, norm=self.attention_norm))
        x = step.project(y, self.attention.out.weight, residual=x)
        y = step.project(x, self.up.weight, norm=self.mlp_norm, gated=True)
        return step.project(y, self.down.weight, residual=x)


class LanguageModel(Model):
    kind = "language model"
    cuda_dtype = torch.bfloat16
    config: LMConfig

    def __init__(self, config: LMConfig, tokenizer: Tokenizer) -> None:
        super().__init__()
        if len(tokenizer) != config.vocab_size:
            raise InputError(f"the tokenizer has {len(tokenizer)} tokens, but vocab_size is {config.vocab_size}")
        self.config, self.tokenizer = config, tokenizer
        self.embedding = nn.Embedding(config.vocab_size, config.width)  # also the output head
        nn.init.normal_(self.embedding.weight, std=0.03)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.final_norm = nn.RMSNorm(config.width, config.norm_eps)

    @classmethod
    def build(cls, saved: Checkpoint) -> Self:
        return cls(LMConfig.parse(saved.config), Tokenizer(saved.tokenizer))

    def tokenizer_file(self) -> bytes:
        return self.tokenizer.file

    def encode(self, text: str) -> list[int]:
        """A prompt's tokens: BOS, as in every training window, then the text."""
        return [self.tokenizer.bos, *self.tokenizer.encode(text)]

    def eviction_bounds(self, max_length: int) -> list[float]:
        """By layer, the history at which a key is dead for good. Infinite where no bound is known."""
        return [layer.eviction_bound(max_length) for layer in self.modules() if isinstance(layer, Attention)]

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
    ) -> Tensor:
        """The last layer's states [batch, length, width], for ids that are known to be valid.

        `observer` is shown what each layer attends with. `memory` gains each selective layer's memory loss.
        """
        start = cache.length if cache else 0
        stop = start + input_ids.shape[1]
        if cache and stop > cache.max_length:
            raise InputError(f"the cache was made for {cache.max_length} tokens, and this would make {stop}")
        step = self.new_pass(start, stop, caches=cache.layers if cache else None, observer=observer, memory=memory)
        x = self.run_layers(self.embed(input_ids), step)
        if cache:
            cache.length = stop
        return x

    def new_pass(self, start: int, stop: int, **fields: Any) -> Pass:
        """The step for the positions from `start` to `stop`."""
        positions = torch.arange(start, stop, device=self.device)
        return Pass(positions, rotation(positions, self.config), **fields)

    def embed(self, input_ids: Tensor) -> Tensor:
        return rms_norm(self.embedding(input_ids), [self.config.width], eps=self.config.norm_eps)

    def run_layers(self, x: Tensor, step: Step, layers: range | None = None) -> Tensor:
        for layer in range(self.config.layers) if layers is None else layers:
            x = self.blocks[layer](x, step)
        return x

    def logits(self, features: Tensor) -> Tensor:
        """[..., width] to [..., vocabulary]."""
        return linear(self.final_norm(features), self.embedding.weight)
