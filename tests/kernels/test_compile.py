import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

HOPPER_SHARED = 227 * 1024


@pytest.mark.parametrize(("dtype", "head_dim"), [("bfloat16", 64), ("float16", 128), ("float32", 16)])
def test_the_kernels_compile_for_hopper_once_for_all_lengths(dtype, head_dim):
    command = [sys.executable, "-m", "tests.kernels.compiling", "90", dtype, str(head_dim)]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    lines = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True).splitlines()
    kernels = [json.loads(line) for line in lines]
    assert {"write_bias", "backward_votes", "normalise", "backward_pull", "scan_keys", "dilute"} <= {
        kernel["name"] for kernel in kernels
    }
    assert not [kernel for kernel in kernels if kernel["recompiled"] or kernel["shared"] > HOPPER_SHARED]
    if dtype == "bfloat16":
        assert all(kernel["wgmma"] for kernel in kernels if kernel["name"] in ("forward", "backward"))
