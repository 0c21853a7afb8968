"""Every Triton kernel compiles for real cards. The interpreter is off for that, so it takes another process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.kernels.compiling import SHARED

HEAVY = {"tally", "attend", "quiet_back", "voted_back", "normalise", "forward", "backward", "backward_pull"}


def compiled(script, *arguments):
    command = [sys.executable, "-m", f"tests.kernels.{script}", *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    lines = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]).splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim"),
    [(90, "bfloat16", 64), (90, "float16", 128), (80, "bfloat16", 128), (89, "bfloat16", 64), (89, "float32", 128)],
)
def test_the_kernels_fit_the_card_and_compile_once_for_all_lengths(capability, dtype, head_dim):
    kernels = compiled("compiling", capability, dtype, head_dim)
    assert HEAVY | {"scan_keys", "dilute"} <= {kernel["name"] for kernel in kernels}
    assert not [kernel for kernel in kernels if kernel["recompiled"] or kernel["shared"] > SHARED[capability]]
    if capability == 90:
        assert all(kernel["wgmma"] for kernel in kernels if kernel["name"] in HEAVY)


def test_the_other_architectures_compile_for_hopper():
    kernels = compiled("compiling_decode")
    names = {kernel["name"] for kernel in kernels}
    assert {"_project", "_append", "scan_keys", "dilute", "_vote", "_join", "selective"} <= names
    assert max(kernel["shared"] for kernel in kernels) < SHARED[90]


def test_the_maps_compile_for_hopper_once_for_all_lengths_heads_and_windows():
    kernels = compiled("compiling_maps", 90, "bfloat16", 64)
    assert {kernel["name"] for kernel in kernels} == {"selective", "dilution", "normalise"}
    assert all(kernel["wgmma"] and not kernel["recompiled"] and not kernel["stack"] for kernel in kernels)


def test_sampling_compiles_for_hopper_once_for_all_batches():
    kernels = compiled("compiling_sampling")
    assert {kernel["name"] for kernel in kernels} == {"_penalise", "_temper", "_tally", "_cut", "_draw"}
    assert not any(kernel["recompiled"] or kernel["stack"] for kernel in kernels)
