"""The translator's network: a Transformer encoder, and a recurrent decoder that attends to its states.

Shapes: B sentences of S source and T target tokens, K hypotheses a sentence, L decoder layers, width D, V tokens.
"""

import math
from typing import Literal, Self, cast

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from heedful.kernels.linear import linear
from heedful.model.config import Config, Size
from heedful.model.pooling import Attention, Memory
from heedful.model.translation.vocabulary import PAD


class NetworkConfig(Config):
    dim: Size = 256
    hidden: Size = 768  # the width inside a feed-forward block
    encoder_layers: PositiveInt = 4
    encoder_heads: PositiveInt = 4
    decoder_layers: PositiveInt = 2
    score: Literal["dot", "general", "additive"] = "general"
    dropout: float = Field(default=0.0, ge=0, lt=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dim % (2 * self.encoder_heads):
            raise ValueError(f"dim ({self.dim}) must be a multiple of twice encoder_heads ({self.encoder_heads})")
        return self


def sinusoids(length: int, dim: int, device: torch.device) -> Tensor:
    """[length, dim]: each position as sines and cosines of many wavelengths."""
    angles = torch.arange(length, device=device)[:, None] * torch.logspace(0, -3, dim // 2, device=device)
    return torch.cat([angles.sin(), angles.cos()], -1)


class DecoderLayer(nn.Module):
    """A GRU's state scores the encoder's states, and their weighted sum joins it."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        dim = config.dim
        self.gru_norm, self.gru = nn.LayerNorm(dim), nn.GRU(dim, dim, batch_first=True)
        self.state_norm, self.attention = nn.LayerNorm(dim), Attention(config.score, dim)
        self.join = nn.Linear(2 * dim, dim)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, config.hidden), nn.GELU(), nn.Linear(config.hidden, dim)
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, memory: Memory, carried: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """x [B·K, T, D] and the GRU's state [1, B·K, D], to the same two and the weights [B, K·T, S]."""
        with torch.autocast(x.device.type, enabled=False):  # autocast gives a GRU float16, where gradients vanish
            recurrent, last = self.gru(self.gru_norm(x), carried)
        x = x + self.dropout(recurrent)
        state = self.state_norm(x)
        # A sentence's hypotheses are further queries on one memory, which is never copied for them.
        context, weights = self.attention.attend(memory, state.reshape(len(memory.items), -1, x.shape[-1]))
        x = x + self.dropout(self.join(torch.cat([state, context.reshape(x.shape)], -1)))
        return x + self.dropout(self.feed_forward(x)), last, weights


class Network(nn.Module):
    """One embedding table reads the source, reads the target and predicts the next token."""

    def __init__(self, config: NetworkConfig, tokens: int) -> None:
        super().__init__()
        dim = config.dim
        self.embedding = nn.Embedding(tokens, dim)
        nn.init.normal_(self.embedding.weight, std=0.5 / math.sqrt(dim))
        self.encoder = nn.ModuleList(
            nn.TransformerEncoderLayer(
                dim, config.encoder_heads, config.hidden, config.dropout, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(config.encoder_layers)
        )
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.dropout = nn.Dropout(config.dropout)

    def encode(self, source: Tensor) -> list[Memory]:
        """Tokens [B, S], padded on the right, to a state per token, keyed for each decoder layer."""
        padding, x = source == PAD, self._embed(source)
        x = self.dropout(x + sinusoids(x.shape[1], x.shape[2], x.device).to(x.dtype))
        for layer in self.encoder:
            x = layer(x, src_key_padding_mask=padding)
        states = self.encoder_norm(x)
        return [cast(DecoderLayer, layer).attention.remember(states, ~padding) for layer in self.decoder]

    def decode(
        self, previous: Tensor, memories: list[Memory], carried: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Read the tokens [B·K, T], on from the state `carried` [L, B·K, D], and predict the one after each.

        Returns the logits [B·K, T, V], the new state, and the weights that formed the contexts, [L, B, K·T, S].
        """
        x, states, weights = self.dropout(self._embed(previous)), [], []
        for number, (layer, memory) in enumerate(zip(self.decoder, memories, strict=True)):
            x, state, weight = layer(x, memory, None if carried is None else carried[number : number + 1])
            states.append(state)
            weights.append(weight)
        return linear(self.decoder_norm(x), self.embedding.weight), torch.cat(states), torch.stack(weights)

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.embedding(tokens) * math.sqrt(self.embedding.embedding_dim)
        return embedded
