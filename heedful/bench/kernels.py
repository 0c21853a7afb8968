"""The operators beside PyTorch's fastest softmax attention, in the same run."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import mean, median

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from heedful.bench import cases
from heedful.bench.cases import Inputs
from heedful.kernels.softmax import softmax_attention
from heedful.ops import dilution_attention, selective_attention

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
SAMPLES, CALLS = 7, 4


def report(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, trained: Sequence[Inputs]) -> None:
    """Print each case's time, and its multiple of the first row's."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{name}, {str(dtype).removeprefix('torch.')}, batch × heads × length × head size = {list(shape)}")
    print(f"{'case':28}{'forward ms':>12}{'×':>7}{'with backward ms':>19}{'×':>7}")
    peer: list[float] = []
    for case, attention, inputs in _cases(shape, dtype, device, trained):
        times = [mean(milliseconds(attention, x, backward) for x in inputs) for backward in (False, True)]
        peer = peer or times
        print(
            f"{case:28}{times[0]:12.2f}{times[0] / peer[0]:7.2f}{times[1]:19.2f}{times[1] / peer[1]:7.2f}", flush=True
        )


def milliseconds(attention: Attention, inputs: Inputs, backward: bool) -> float:
    """The wall time of the whole public call, launches included: the median of SAMPLES, after one to warm up."""
    q, k, v = (x.detach().requires_grad_(backward) for x in inputs)
    d_out, samples = torch.randn_like(q), []
    for _ in range(1 + SAMPLES):
        start = time.perf_counter()
        for _ in range(CALLS):
            out = attention(q, k, v)
            if backward:
                torch.autograd.grad(out, (q, k, v), d_out)
        if q.is_cuda:
            torch.cuda.synchronize(q.device)
        samples.append((time.perf_counter() - start) * 1000 / CALLS)
    return median(samples[1:])


def _softmax(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return softmax_attention(q, k, v)


def _cases(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, trained: Sequence[Inputs]
) -> Iterator[tuple[str, Attention, Sequence[Inputs]]]:
    q, k, v = torch.randn(3, *shape, dtype=dtype, device=device)
    if device.type == "cuda" and dtype != torch.float32:
        yield "softmax, cuDNN", partial(_softmax, SDPBackend.CUDNN_ATTENTION), [(q, k, v)]
        yield "softmax, flash", partial(_softmax, SDPBackend.FLASH_ATTENTION), [(q, k, v)]
    else:
        yield "softmax", softmax_attention, [(q, k, v)]
    yield "selective, all keys alive", selective_attention, [cases.share_alive(1, shape, dtype, device)]
    yield "selective, 10% alive", selective_attention, [cases.share_alive(0.1, shape, dtype, device)]
    if trained:
        yield "selective, trained", selective_attention, trained
    yield "dilution", dilution_attention, [(q, k, v)]
