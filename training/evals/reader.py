"""How an evaluation runs a model: in chunks, through a cache, and with nothing read back from the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from heedful.model.cache import Cache
from heedful.model.devices import upload
from heedful.model.lm import LanguageModel
from heedful.training.lm import scoring

CPU_CHUNK = 512  # there, softmax over a cache holds a mask of queries by keys
COPIES = 5  # of a cache, at worst: a trunk, its branches, and the storage that one of them is outgrowing


@dataclass(frozen=True)
class Reader:
    """To evaluate another eviction rule, override `new_cache`, and fix `chunk`. See `baselines`."""

    model: LanguageModel
    chunk: int | None = None  # positions between evictions; by default as many as keep the device busy

    def new_cache(self, length: int) -> Cache:
        return self.model.new_cache(length)

    def features(self, ids: Tensor, cache: Cache) -> Tensor:
        return self.model.features(ids, cache)

    def rows(self, length: int) -> int:
        """How many sequences of `length` tokens to keep caches of, side by side."""
        model, config = self.model, self.model.config
        if model.device.type != "cuda":
            return max(1, scoring.tokens_at_once(model) // length)
        total = torch.cuda.get_device_properties(model.device).total_memory
        token = 2 * config.layers * config.key_heads * config.head_dim * model.dtype.itemsize
        return max(1, int(total - torch.cuda.memory_allocated(model.device)) // (COPIES * token * length))

    def read(self, ids: Tensor, cache: Cache) -> Iterator[Tensor]:
        """Continue `cache` with ids [rows, length] from the host, and yield features [rows, some, width] in turn.

        Keys are evicted at multiples of the chunk, so a lossy rule acts alike however the text is handed in.
        """
        busy = max(1, scoring.tokens_at_once(self.model) // len(ids))
        chunk = self.chunk or (busy if self.model.device.type == "cuda" else min(busy, CPU_CHUNK))
        ids = upload(ids, self.model.device)
        while ids.shape[1]:
            if cache.length and cache.length % chunk == 0:
                cache.evict()
            some = chunk - cache.length % chunk
            yield self.features(ids[:, :some], cache)
            ids = ids[:, some:]

    def losses(self, windows: Tensor, cache: Cache | None = None) -> Tensor:
        """Nats [rows, targets] on the device, for a batch of `scoring`'s windows."""
        model, inputs = self.model, scoring.inputs_for(self.model, windows)
        cache = cache or self.new_cache(inputs.shape[1])
        targets = upload(scoring.targets_of(model, windows), model.device)
        losses = [
            scoring.token_losses(model, features, targets[:, cache.length - features.shape[1] : cache.length])
            for features in self.read(inputs, cache)
        ]
        return torch.cat(losses, 1)
