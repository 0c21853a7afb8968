import dataclasses
import functools
import os
from unittest import mock

import numpy as np
import pytest
import torch

from heedful.kernels.inputs import HAS_TRITON

INTERPRETED = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Fill new tensors with NaN, which exposes any element that a kernel reads without having written it."""

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min // 2)

        return poisoned

    for name in "new_empty", "new_empty_strided":
        monkeypatch.setattr(torch.Tensor, name, poisoning(getattr(torch.Tensor, name)))


@pytest.fixture(autouse=True)
def interpreter_with_bfloat16(monkeypatch):
    """Triton's interpreter keeps bfloat16 as bit patterns, multiplies those as integers, and rounds towards zero."""
    if not INTERPRETED:
        yield
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widen(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(builder, x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, widen(x), dtype)
        rounded = torch.tensor(widen(x).data).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def multiply(builder, a, b):
        return rounding_cast(builder, builder.binary_op(widen(a), widen(b), np.multiply), a.dtype)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda it, a, b, *rest: dot(it, widen(a), widen(b), *rest))
    monkeypatch.setattr(InterpreterBuilder, "create_fmul", multiply)
    with np.errstate(all="ignore"):  # the kernels compute with infinities on purpose
        yield


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Over half of its time would go to patching the language again at each call of a helper, and to working out
    integer overflows that it never reports."""
    if not INTERPRETED:
        return
    from triton.runtime import interpreter

    launch, patch, builder = interpreter.GridExecutor.__call__, interpreter._patch_lang, interpreter.interpreter_builder

    def patching_once(executor, *args, **kwargs):
        scopes = {}

        def by_module(function):
            if function.__module__ not in scopes:
                scopes[function.__module__] = patch(function)
            return scopes[function.__module__]

        with mock.patch.object(interpreter, "_patch_lang", by_module):
            return launch(executor, *args, **kwargs)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", patching_once)
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


@pytest.fixture
def small_chunks(monkeypatch):
    """Make a few hundred queries fill several chunks, spans and splits of the selective kernels."""
    if HAS_TRITON:
        from heedful.kernels.launch import Plan

        monkeypatch.setattr("heedful.kernels.launch.plan_for", functools.cache(lambda *_: Plan()))  # plans of its own
        monkeypatch.setattr("heedful.kernels.selective.lists.CHUNK", 128)
        monkeypatch.setattr("heedful.kernels.selective.lists.STRETCH", 256)
        monkeypatch.setattr("heedful.kernels.selective.forward.TABLE", 2**12)
        monkeypatch.setattr("heedful.kernels.tiles.SPLIT", 96)
