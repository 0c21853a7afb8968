"""`python -m tests.kernels.compiling_maps 90 bfloat16 64`: as `compiling`, for the kernels of the maps."""

import sys

import torch

from heedful.kernels.maps.grid import Grid
from heedful.kernels.maps.op import new_trace
from tests.definition import VIEWS, drain
from tests.kernels.compiling import compiling_for, report


def launch_all(dtype, head_dim, length, heads, start):
    q = torch.zeros(4, length, head_dim, dtype=dtype)
    for operator in ("selective", "dilution"):
        for view in VIEWS:
            drain(new_trace(operator, q, q, 50.0).pooled(view, heads, Grid(range(start, length), range(length), 16)))


def main(capability, dtype, head_dim):
    with compiling_for(int(capability)) as kernels:
        launch_all(getattr(torch, dtype), int(head_dim), 301, [0, 1, 2, 3], 0)
        first = set(kernels)
        for sizes in (1, [0], 0), (16, [2, 1], 1), (2500, [3], 2049):
            launch_all(getattr(torch, dtype), int(head_dim), *sizes)
    report(kernels, first)


if __name__ == "__main__":
    main(*sys.argv[1:])
