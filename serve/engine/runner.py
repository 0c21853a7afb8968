"""Computes turns on the model's device, and owns the pool there."""

import contextlib
import dataclasses
import math
from collections.abc import Container, Iterator, Sequence

import torch

from heedful.kernels.decode.storage import PAGE
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.model.paged.pool import Pool, page_bytes
from heedful.serve.engine.decoder import Decoder, Launched
from heedful.serve.engine.job import Job
from heedful.serve.engine.limits import MAX_RUNNING, MAX_RUNNING_CONVERTED
from heedful.serve.engine.pace import PACES
from heedful.serve.engine.pages import Entries, Pages
from heedful.serve.engine.prefiller import Prefiller, captured_lengths
from heedful.serve.engine.prefixes import Prefixes, Transfer
from heedful.serve.engine.turns import Decode, Evict, Prefill


class Runner:
    def __init__(
        self, model: LanguageModel, budget: int, max_context: int, *, evict: bool, skip: bool, reuse: bool
    ) -> None:
        self._model, self._device, self._skip, self._reuse = model, model.device, skip, reuse
        layers, heads, pace = model.config.layers, model.config.heads, PACES[model.device.type]
        self._bounds = model.eviction_bounds(max_context) if evict else [math.inf] * layers
        self.rows = MAX_RUNNING_CONVERTED if model.config.selector else MAX_RUNNING
        self._pages = min(budget // page_bytes(model) - 1, self.rows * layers * math.ceil(max_context / PAGE))
        if self._pages < layers:
            raise InputError(
                f"cache_gib is too small: the model needs at least {(layers + 1) * page_bytes(model)} bytes"
            )
        self.size = f"{budget / 2**30:.3g} GiB of cache"
        whole = self._bounds.count(math.inf)  # layers that keep every key
        self.max_length = min(max_context, (self._pages - layers + whole) // whole * PAGE) if whole else max_context
        costs = {"area": pace.area // heads, "overhead": pace.overhead // heads, "dense": pace.dense // heads}
        self.pace = dataclasses.replace(pace, **costs, **captured_lengths(model))
        self.runs_ahead = self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device, priority=-1) if self.runs_ahead else None  # before maps
        self._is_open = False  # whether `_pool`, `_prefiller` and `_decoder` exist

    def new_pages(self) -> tuple[Pages, Prefixes]:
        config = self._model.config
        shares = [config.operator(layer) == "softmax" for layer in range(config.layers)]
        pages = Pages(self._pages, PAGE, self.rows, [bound < math.inf for bound in self._bounds], shares)
        return pages, Prefixes(pages, self.pace, rewinds=all(shares) and not config.key_shift, enabled=self._reuse)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Set up the calling thread for turns. The first time, this allocates the pool and captures the graphs."""
        with torch.inference_mode(), torch.cuda.device(self._device if self._stream else -1):
            if self._stream:
                self._stream.wait_stream(torch.cuda.default_stream())  # which may still be writing the weights
            with torch.cuda.stream(self._stream):
                if not self._is_open:
                    self._pool = Pool(self._model, self._pages, self.rows, self.max_length, self._bounds)
                    self._prefiller = Prefiller(self._model, self._pool, self.pace, self._skip)
                    self._decoder, self._is_open = Decoder(self._model, self._pool), True
                yield

    def assign(self, entries: Sequence[Entries]) -> None:
        self._pool.assign(entries)

    def transfer(self, transfer: Transfer) -> None:
        prefix = transfer.prefix
        if transfer.copies is not None and len(transfer.copies):
            self._pool.copy(transfer.copies)
        if transfer.keeps:
            prefix.last_keys = self._pool.last_keys[:, transfer.row].clone()
        else:
            assert prefix.last_keys is not None, "keeping this prefix has just failed"
            self._pool.resume(transfer.row, prefix.holding.evicted, prefix.last_keys)

    def prefill(self, turn: Prefill) -> int:
        """Returns how many tokens have now passed the last layer."""
        if turn.start == turn.layers.start == 0:
            self._pool.begin(turn.row)
        if turn.start < turn.stop:
            self._prefiller.read(turn)
        if turn.last:
            self._decoder.begin(turn.row, turn.jobs[0])
        return (turn.stop - turn.start) * (turn.layers.stop == self._model.config.layers)

    def decode(self, turn: Decode) -> Launched:
        return self._decoder.launch(turn)

    def evict(self, turn: Evict) -> list[list[int]]:
        return self._pool.evict(turn.rows, turn.lengths)

    def keep_only(self, running: Container[Job]) -> None:
        self._prefiller.keep_only(running)

    def check(self) -> None:
        """Raise if the device is broken. After some CUDA errors, nothing more will run in this process."""
        if self._stream:
            self._stream.synchronize()

    def close(self) -> None:
        """Give the memory back."""
        if self._is_open:
            with contextlib.suppress(RuntimeError):
                self.check()
            self._is_open = False
            del self._pool, self._prefiller, self._decoder
