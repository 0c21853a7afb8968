import math

import pytest
import torch

from heedful.kernels.selective.bound import margin
from tests.tiny import FOREIGN, tiny_lm


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"key_shift": True},
        {"norm": "layer", "biases": ("norm", "qkv")},
        {"channel_norm": True, "positions": "rope", "rope_scaling": {"kind": "linear", "factor": 2, "gain": 1.5}},
    ],
    ids=str,
)
def test_inputs_trained_to_break_the_bound_come_near_it_and_fail(fields):
    model = tiny_lm(**FOREIGN | {"layers": 1, "kv_heads": 2} | fields)
    block, x = model.blocks[0], torch.randn(32, 4, 32, requires_grad=True)
    if block.attention.shift is not None:
        block.attention.shift.fill_(1.5)
    optimizer, turn = torch.optim.Adam([x], 0.2), model.new_pass(0, 4).rotation
    for _ in range(60):
        q, k, _, _ = block.attention.heads(block.attention.qkv(block.attention_norm(x)), None, turn)
        gaps = (q[:, 3] * (k[:, 1] - k[:, 3]).repeat_interleave(2, 1)).sum(-1).amax(1) / math.sqrt(16)
        optimizer.zero_grad()
        gaps.sum().neg().backward()
        optimizer.step()
    bound = model.eviction_bounds(100)[0] - margin(100, torch.float32)
    assert bound / 5 < gaps.max() < bound
