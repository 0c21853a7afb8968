"""How one call of a language model is computed. The model says what each block does, and a step says how."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.nn.functional import gelu

from heedful.kernels.dilution.op import dilution_attention
from heedful.kernels.linear import gated_linear, linear, swiglu
from heedful.kernels.packed import MOST_ROWS, Map
from heedful.kernels.selective.op import selective
from heedful.kernels.softmax import softmax_attention
from heedful.model.attention import Attention, Norm
from heedful.model.lm_config import Activation
from heedful.model.rope import Rotation
from heedful.model.sight import Sight


class Step(ABC):
    positions: Tensor  # of the tokens
    maps: Mapping[int, Map] | None = None  # by the id of each matrix, a packed copy to use in its place

    def project(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """A linear map with the small operations around it, in one call so that a step can fuse them."""
        x, gated = x if norm is None else norm(x), activation == "swiglu"
        if self.maps and x.numel() <= MOST_ROWS * x.shape[-1]:
            x = swiglu(self.maps[id(weight)](x)) if gated else self.maps[id(weight)](x)
        else:
            x = (gated_linear if gated else linear)(x, weight, bias)
        if activation and not gated:
            x = gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")
        return x if residual is None else residual + x

    @abstractmethod
    def attend(self, layer: Attention, qkv: Tensor, ballot: Tensor | None = None) -> Tensor:
        """From a layer's projection [..., features], and its selector's, to its heads' outputs, joined."""


class Slots(Protocol):
    """One layer's cache of the sequences in a `Pass`."""

    history: Tensor | None  # selective: [batch, slots]; dilution: [batch, heads, slots]
    last_key: Tensor | None

    def append(self, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Store k and v [batch, kv_heads, length, head_dim], and return all the keys and values."""

    def append_selector(self, k: Tensor) -> Tensor:
        """After `append`: store those tokens' selector keys [batch, length, size], and return all of them."""


@dataclass(frozen=True)
class Pass(Step):
    """Sequences [batch, length, …] of equal length: training, scoring and prefill."""

    positions: Tensor  # [length]
    rotation: Rotation | None
    caches: Sequence[Slots] | None = None  # by layer
    observer: Callable[[Sight], None] | None = None
    memory: list[Tensor] | None = None  # gains each selective layer's memory loss
    skip: bool = True
    maps: Mapping[int, Map] | None = None

    def attend(self, layer: Attention, qkv: Tensor, ballot: Tensor | None = None) -> Tensor:
        cache = self.caches[layer.layer] if self.caches else None
        *heads, last_key = layer.heads(qkv, cache.last_key if cache else None, self.rotation)
        q, k, v = (part.transpose(1, 2) for part in heads)
        history, selector = None, layer.selector(ballot) if layer.selector else None
        if cache:
            history = cache.history
            k, v = cache.append(k, v, self.positions)
            selector = selector and (selector[0], cache.append_selector(selector[1]))
        if self.observer:
            self.observer(Sight(layer.operator, q, k, v, selector))

        if layer.operator == "selective":
            length, measure = q.shape[2], self.memory is not None
            skip = self.skip and length > 1  # for one query, finding the dead keys costs as much as attending
            y, history, held = selective(
                q, k, v, history, selector=selector, cutoff=layer.cutoff, skip=skip, keep=bool(cache), measure=measure
            )
            if self.memory is not None:
                self.memory.append(held.mean() / (length * (length + 1) / 2))
        elif layer.operator == "dilution":
            y, history = dilution_attention(q, k, v, history=history, return_history=True)
        else:
            y = softmax_attention(q, k, v)

        if cache:
            cache.history, cache.last_key = history, last_key.clone()
        return y.transpose(1, 2).flatten(2)
