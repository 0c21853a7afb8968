"""Launching a pass's kernels without working everything out again.

On short inputs, choosing tiles, making views and Triton's search for each compiled kernel take longer than the GPU's
work. They all come out the same for the same `signature`, so a pass that keeps meeting one is recorded and replayed.
Unlike a CUDA graph, a replay takes new tensors and allocates its own results.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import driver

from heedful.kernels.recording import Recording

Pass = Callable[..., Any]
RECORD_AT = 8  # the call that is recorded. Recording costs about as much as this many replays save
_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
_one_at_a_time = threading.Lock()  # a dispatch mode saves and restores flags that all threads share


class Kernel:
    """A jitted function whose launches, `kernel[grid](…)`, can be recorded."""

    def __init__(self, jitted: Any) -> None:
        self.jitted, self.parameters = jitted, inspect.signature(jitted.fn).parameters

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *args: Any, **named: Any) -> None:
        compiled = self.jitted.run(*args, grid=grid, warmup=False, **named)
        if recording := _recording.get():
            rest = [named.get(name, parameter.default) for name, parameter in self.parameters.items()][len(args) :]
            recording.launched(compiled, grid, (*args, *rest))


@dataclass
class Plan:
    calls: int = 0
    replay: Pass | None = None


@functools.lru_cache(maxsize=1024)
def plan_for(*signature: Any) -> Plan:
    return Plan()


def signature(arguments: tuple[Any, ...]) -> list[Any]:
    """All that a pass, or Triton, can tell about its arguments without reading the GPU's memory.

    Triton specialises on types, on the values of numbers, and on whether an address is a multiple of 16.
    """
    return [
        (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16) if isinstance(x, Tensor) else (type(x), x)
        for x in arguments
    ]


def _is_watched() -> bool:
    """Whether Triton's profiler or a dispatch mode, as in selective checkpointing, expects to see every step."""
    hook = knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook) or torch._C._len_torch_dispatch_stack())


def replayed(run: Pass) -> Pass:
    """`run` on the device of its first argument, and replayed once a signature repeats.

    It takes tensors and plain values, and returns new tensors. Its steps must depend on nothing but the signature,
    and whatever it launches must be a `Kernel`: a replay would leave out any other.
    """

    def record(plan: Plan, arguments: tuple[Any, ...]) -> Any:
        recording = Recording(arguments)
        token = _recording.set(recording)
        try:
            with _one_at_a_time, recording:
                results = run(*recording.arguments)
        finally:
            _recording.reset(token)
        plan.replay = recording.function(results)
        return results

    @functools.wraps(run)
    def call(*arguments: Any) -> Any:
        device = arguments[0].get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return call(*arguments)
        if _is_watched():
            return run(*arguments)
        settings = knobs.runtime.debug, knobs.compilation.instrumentation_mode, torch.is_autocast_enabled()
        plan = plan_for(run, settings, *signature(arguments))
        if plan.replay:
            stream = driver.active.get_current_stream(device)
            return plan.replay(stream, *[x for x in arguments if isinstance(x, Tensor)])
        plan.calls += 1
        return record(plan, arguments) if plan.calls == RECORD_AT else run(*arguments)

    return call
