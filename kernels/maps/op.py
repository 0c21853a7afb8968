"""Chooses between Triton and PyTorch, as the operators do."""

import math
from collections.abc import Sequence

from torch import Tensor

from heedful.kernels.inputs import is_fused, sum_dtype
from heedful.kernels.maps.chunked import ChunkedTrace
from heedful.kernels.maps.trace import Trace


def new_trace(operator: str, q: Tensor, k: Tensor, bound: float = math.inf, selector: Sequence[Tensor] = ()) -> Trace:
    """See `Trace`."""
    if not is_fused(q):
        q, k, *selector = (x.to(sum_dtype(q)) for x in (q, k, *selector))
        return ChunkedTrace(operator, q, k, bound, selector)
    from heedful.kernels.maps.fused import FusedTrace

    return FusedTrace(operator, q, k, bound, selector)
