"""Compile the Triton kernels for a GPU that need not be there.

`python -m tests.kernels.compiling 90 bfloat16 64` prints each kernel's registers, spills and shared memory.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from heedful.kernels.selective.op import selective
from heedful.model.paged.decoding import decode
from heedful.model.paged.fused_decoding import MOST_FUSED
from heedful.model.paged.pool import Pool
from heedful.ops import dilution_attention
from tests.kernels.harness import on_path
from tests.tiny import tiny_lm

SHARED = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # bytes for a program: Ampere, Ada and Hopper


@contextlib.contextmanager
def compiling_for(capability):
    """Launches on CPU tensors compile and don't run. Yields the distinct kernels, by hash."""
    kernels, run = {}, JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = driver.get_current_stream.return_value = 0
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(JITFunction, "run", compile_only), on_path("triton"), contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("heedful.kernels.tiles.card", lambda _: (132, SHARED[capability])))
        early = {"EARLY": capability >= 90, "launch_pdl": capability >= 90}
        for module in "decode.append", "decode.attention", "decode.small", "sampling.blocks":
            stack.enter_context(mock.patch(f"heedful.kernels.{module}.early_launch", lambda _: early))
        yield kernels


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    found = {"registers": registers, "stack": stack, "shared": kernel.metadata.shared}
    return {"name": kernel.name, **found, "wgmma": "wgmma" in kernel.asm["ptx"]}


def report(kernels, first):
    """A line of JSON for each. One that is not among the `first` was compiled again for other sizes."""
    for key, kernel in kernels.items():
        print(json.dumps(resources(kernel) | {"recompiled": key not in first}))


def launch_all(dtype, head_dim, queries, past):
    q = torch.zeros(2, 4, queries, head_dim, dtype=dtype, requires_grad=True)
    k = torch.zeros(2, 4, past + queries, head_dim, dtype=dtype)
    selective(q, k, k, torch.zeros(2, past), measure=True).out.backward(q)
    dilution_attention(q, k, k, history=torch.zeros(2, 4, past)).backward(q)


def launch_decode(dtype, head_dim, batch, length):
    operators = "selective", "dilution", "softmax"
    model = tiny_lm(*operators, width=768, hidden=2048, head_dim=head_dim, positions="rope").to(dtype)
    pool = Pool(model, 64, 128, length, model.eviction_bounds(length))
    decode(model, pool, *(torch.zeros(batch, dtype=torch.int64) for _ in range(4)))


def main(capability, dtype, head_dim):
    with compiling_for(int(capability)) as kernels:
        launch_all(getattr(torch, dtype), int(head_dim), 301, 5000)
        for batch in 3, MOST_FUSED + 1:  # past it, the linear maps take other kernels
            launch_decode(getattr(torch, dtype), int(head_dim), batch, 100)
        first = set(kernels)
        for queries, past in (1, 0), (1, 1), (16, 32), (302, 7), (2500, 0):
            launch_all(getattr(torch, dtype), int(head_dim), queries, past)
        for batch, length in (1, 1), (16, 1024), (128, 999):
            launch_decode(getattr(torch, dtype), int(head_dim), batch, length)
    report(kernels, first)


if __name__ == "__main__":
    main(*sys.argv[1:])
