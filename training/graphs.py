"""Replaying GPU work as CUDA graphs. A small model's step is otherwise bound by launching its kernels."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


class Graphs:
    """Runs a function of tensors that never waits for the GPU, and has the same effects whenever it is called."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.seconds = 0.0  # spent in warming up and capturing
        self._function, self._stream = function, torch.cuda.Stream()
        self._graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def warm_up(self, *inputs: Tensor) -> Tensor:
        """An ordinary call, in which kernels can compile. It drops the graphs so far, whose memory it needs."""
        with self._preparing():
            self._graphs.clear()
            torch.cuda.empty_cache()
            return self._function(*inputs)

    def replay(self, *inputs: Tensor) -> Tensor:
        """A call with shapes that have been warmed up. The first captures their graph."""
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._graphs:
            graph, given = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
            pool = next((other.pool() for other, _, _ in self._graphs.values()), None)
            with self._preparing(), torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                self._graphs[shapes] = graph, given, self._function(*given)
        graph, given, result = self._graphs[shapes]
        for place, tensor in zip(given, inputs, strict=True):
            place.copy_(tensor)
        graph.replay()
        return result.clone()

    @contextlib.contextmanager
    def _preparing(self) -> Iterator[None]:
        """Autograd remembers streams, so warming up uses the one that captures."""
        torch.cuda.synchronize()
        started = time.monotonic()
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()
        self.seconds += time.monotonic() - started
