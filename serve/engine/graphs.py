"""CUDA graphs of functions that take one tensor of integers."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_capturing = threading.Lock()  # PyTorch allows one capture at a time


class Graph:
    """`function` must have run before, so that its kernels are compiled.

    Graphs with the same `memory` overwrite each other's results, so use each result before the next replay.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], given: Tensor, memory: Any) -> None:
        self._graph, self._given = torch.cuda.CUDAGraph(), given
        with _capturing:
            self._graph.capture_begin(memory, capture_error_mode="thread_local")
            try:
                self._result = function(given)
            finally:
                self._graph.capture_end()

    def __call__(self, given: NDArray[np.int64]) -> Tensor:
        self._given.copy_(torch.from_numpy(given).pin_memory(), non_blocking=True)
        self._graph.replay()
        return self._result
