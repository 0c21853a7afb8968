import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.kernels.compiling import SHARED

HEAVY = {"tally", "attend", "quiet_back", "voted_back", "normalise", "forward", "backward", "backward_pull"}


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim"),
    [(90, "bfloat16", 64), (90, "float16", 128), (80, "bfloat16", 128), (89, "bfloat16", 64), (89, "float32", 128)],
)
def test_the_kernels_fit_the_card_and_compile_once_for_all_lengths(capability, dtype, head_dim):
    command = [sys.executable, "-m", "tests.kernels.compiling", str(capability), dtype, str(head_dim)]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    lines = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True).splitlines()
    kernels = [json.loads(line) for line in lines]
    assert HEAVY | {"scan_keys", "dilute"} <= {kernel["name"] for kernel in kernels}
    assert not [kernel for kernel in kernels if kernel["recompiled"] or kernel["shared"] > SHARED[capability]]
    if capability == 90:
        assert all(kernel["wgmma"] for kernel in kernels if kernel["name"] in HEAVY)
