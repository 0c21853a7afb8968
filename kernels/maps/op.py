"""Chooses between Triton and PyTorch, as the operators do."""

import math

from torch import Tensor

from heedful.kernels.inputs import is_fused, sum_dtype
from heedful.kernels.maps.chunked import ChunkedTrace
from heedful.kernels.maps.trace import Trace


def new_trace(operator: str, q: Tensor, k: Tensor, bound: float = math.inf) -> Trace:
    """See `Trace`."""
    if not is_fused(q):
        return ChunkedTrace(operator, q.to(sum_dtype(q)), k.to(sum_dtype(q)), bound)
    from heedful.kernels.maps.fused import FusedTrace

    return FusedTrace(operator, q, k, bound)
