"""Triton's real front end on a driver whose kernels are never compiled: they note each launch, and are interpreted."""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import _disable_current_modes
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

POINTERS = {
    "*fp32": torch.float32,
    "*fp16": torch.float16,
    "*bf16": torch.bfloat16,
    "*i32": torch.int32,
    "*i8": torch.int8,
}


def as_received(value, kind):
    """Like the real launcher, this takes a tensor or its address for a pointer."""
    if isinstance(kind, tuple):
        return tuple(as_received(*pair) for pair in zip(value, kind, strict=True))
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def as_interpreted(value, kind):
    if isinstance(kind, tuple):
        return tuple(as_interpreted(*pair) for pair in zip(value, kind, strict=True))
    if kind in POINTERS:
        return torch.frombuffer((ctypes.c_char * POINTERS[kind].itemsize).from_address(value), dtype=POINTERS[kind])
    return value


@contextlib.contextmanager
def fake_gpu(interpret):
    """Yields its current `stream`, its `launches`, and the count of `searches` for a kernel that Triton has made."""
    gpu, fronts, interpreter = SimpleNamespace(stream=0, launches=[], searches=0), {}, InterpretedFunction.run

    def compile_nothing(source, options, **_):
        kinds, interpreted = tuple(source.signature.values()), InterpretedFunction(source.fn.fn)

        def run(x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *arguments):
            arguments = as_received(arguments, kinds)
            gpu.launches.append((function, metadata, (x, y, z), stream, repr(arguments)))
            if interpret:
                with _disable_current_modes():  # the interpreter's own use of PyTorch is no part of a pass
                    interpreter(interpreted, *as_interpreted(arguments, kinds), grid=(x, y, z), warmup=False)

        function = repr((source.name, kinds, source.constants, source.attrs))
        return SimpleNamespace(run=run, function=function, packed_metadata=repr(options), launch_metadata=mock.Mock())

    def search(self, *args, **kwargs):
        gpu.searches += 1
        if self not in fronts:
            fronts[self] = JITFunction(self.fn, **self.kwargs)
        return fronts[self].run(*args, **kwargs)

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: gpu.stream,
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch("triton.compiler.compile", compile_nothing),
        mock.patch.object(InterpretedFunction, "run", search),
    ):
        yield gpu
