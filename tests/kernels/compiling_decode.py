"""Compile each architecture's decode step for Hopper, and print the kernels' resources as JSON."""

import json

import torch

from heedful.model.decoding import decode
from heedful.model.pool import Pool
from tests.kernels.compiling import compiling_for, resources
from tests.kernels.test_decode import MODELS
from tests.tiny import tiny_lm

with compiling_for(90) as kernels:
    for name in "gpt-2", "qwen3", "published hybrid":
        model = tiny_lm(**MODELS[name] | {"width": 576}).to(torch.bfloat16)
        pool = Pool(model, 4, 4, 100, model.eviction_bounds(100))
        decode(model, pool, *torch.zeros(4, 3, dtype=torch.int64))
print(json.dumps([resources(kernel) for kernel in kernels.values()]))
