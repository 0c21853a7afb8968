"""The operators beside PyTorch's fastest softmax attention, in the same run."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import mean, median

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from heedful.bench import cases
from heedful.bench.cases import Inputs
from heedful.bench.figures import hardware
from heedful.ops import dilution_attention, selective_attention

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
SAMPLES, CALLS = 7, 4
TARGETS = {  # multiples of cuDNN's time on an H100 at the default shape: forward, and with backward
    "selective, all keys alive": "1.8 / 2.2",
    "selective, 10% alive": "0.5 / 0.5",
    "selective, trained": "0.5 / 0.5",
    "dilution": "3.3 / 2.8",
}


def report(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, trained: Sequence[Inputs], graphs: bool = False
) -> None:
    """Print each case's time, and its multiple of the first row's."""
    sizes = f"batch × heads × length × head size = {list(shape)}"
    print(hardware(device), str(dtype).removeprefix("torch."), sizes, sep=", ")
    print(f"{'case':36}{'forward ms':>12}{'×':>7}{'with backward ms':>19}{'×':>7}  target")
    peer: list[float] = []
    clock = graphed if graphs else timed
    for case, attention, inputs in _cases(shape, dtype, device, trained):
        times = [mean(clock(one_call(attention, x, backward), device) for x in inputs) for backward in (False, True)]
        peer = peer or times
        figures = f"{times[0]:12.2f}{times[0] / peer[0]:7.2f}{times[1]:19.2f}{times[1] / peer[1]:7.2f}"
        print(f"{case:36}{figures}  {TARGETS.get(case, '')}", flush=True)


def one_call(attention: Attention, inputs: Inputs, backward: bool) -> Callable[[], object]:
    q, k, v = (x.detach().requires_grad_(backward) for x in inputs)
    if not backward:
        return lambda: attention(q, k, v)
    d_out = torch.randn_like(q)
    return lambda: torch.autograd.grad(attention(q, k, v), (q, k, v), d_out)


def timed(call: Callable[[], object], device: torch.device, samples: int = SAMPLES, calls: int = CALLS) -> float:
    """Wall time in ms, launches included: the median of the samples, after one to warm up."""
    times = []
    for _ in range(1 + samples):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) * 1000 / calls)
    return median(times[1:])


def graphed(call: Callable[[], object], device: torch.device, calls: int = CALLS) -> float:
    """The time in ms of the same call as a CUDA graph, which leaves out the host's work."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return timed(graph.replay, device, calls=calls)


def milliseconds(
    attention: Attention, inputs: Inputs, backward: bool, samples: int = SAMPLES, calls: int = CALLS
) -> float:
    """The time of the whole public call."""
    return timed(one_call(attention, inputs, backward), inputs[0].device, samples, calls)


def softmax(q: Tensor, k: Tensor, v: Tensor, backends: Sequence[SDPBackend] = (SDPBackend.CUDNN_ATTENTION,)) -> Tensor:
    """Causal attention. A chunk on a cache goes unmasked, since cuDNN would line it up with the first key."""
    with sdpa_kernel([*backends]):
        causal, grouped = q.shape[2] == k.shape[2], q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def _cases(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, trained: Sequence[Inputs]
) -> Iterator[tuple[str, Attention, Sequence[Inputs]]]:
    q, k, v = torch.randn(3, *shape, dtype=dtype, device=device)
    if device.type == "cuda" and dtype != torch.float32:
        yield "softmax, cuDNN", softmax, [(q, k, v)]
        yield "softmax, flash", partial(softmax, backends=[SDPBackend.FLASH_ATTENTION]), [(q, k, v)]
    else:
        yield "softmax", partial(scaled_dot_product_attention, is_causal=True), [(q, k, v)]
    yield "selective, all alive and voted on", selective_attention, [cases.faint_votes(shape, dtype, device)]
    yield "selective, skipping off", partial(selective_attention, skip=False), [(q, k, v)]
    yield "selective, all keys alive", selective_attention, [cases.share_alive(1, shape, dtype, device)]
    yield "selective, 10% alive", selective_attention, [cases.share_alive(0.1, shape, dtype, device)]
    if trained:
        yield "selective, trained", selective_attention, trained
    yield "dilution", dilution_attention, [(q, k, v)]
