"""Compile each architecture's decode step, and a converted model's kernels, for Hopper. Print their resources."""

import torch

from heedful.kernels.maps.grid import Grid
from heedful.kernels.maps.op import new_trace
from heedful.kernels.prefill import selecting
from heedful.kernels.prefill.chunk import Chunk
from heedful.model.paged.decoding import decode
from heedful.model.paged.pool import Pool
from tests.definition import drain
from tests.kernels.compiling import compiling_for, report
from tests.kernels.test_decode import MODELS
from tests.tiny import tiny_converted, tiny_lm

with compiling_for(90) as kernels:
    for name in "gpt-2", "qwen3", "published hybrid":
        model = tiny_lm(**MODELS[name] | {"width": 576}).to(torch.bfloat16)
        pool = Pool(model, 4, 4, 100, model.eviction_bounds(100))
        decode(model, pool, *torch.zeros(4, 3, dtype=torch.int64))
    model = tiny_converted(size=16, width=576, heads=9, kv_heads=3, head_dim=64, layers=1).to(torch.bfloat16)
    pool, ids = Pool(model, 4, 4, 100, model.eviction_bounds(100)), torch.zeros(128, dtype=torch.int64)
    decode(model, pool, *torch.zeros(4, 3, dtype=torch.int64))
    q = torch.zeros(1, 128, 16, dtype=torch.bfloat16)
    selecting.join(q[0], q[0], 0, pool.storage, Chunk(pool.table, pool.evicted, ids[:3]), 0)
    heads = torch.zeros(2, 128, 64, dtype=torch.bfloat16)
    drain(
        new_trace("selective", heads, heads, 10.0, (q, q)).pooled("weights", [0, 1], Grid(range(128), range(128), 16))
    )
report(kernels, kernels)
