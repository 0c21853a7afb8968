"""Sums past float16's range, at a size that needs no GPU."""

import pytest
import torch

from tests.kernels.harness import OPERATORS, PATHS, error, normal, on_path


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("operator", OPERATORS)
def test_float16_keeps_its_history_in_float32(operator, path):
    q, k, v = normal(1, 2, 160, 16, torch.float16)
    q, k = q + 12, k + 12  # logits near 600, so that 160 votes pass 65,504
    if operator == "dilution":
        q, k = (q - 12) * 20, k - 12  # logits far apart, so that demands fall below 1e-9
    public = OPERATORS[operator][0]
    with on_path("pytorch"):
        truth = public(q.double(), k.double(), v.double(), return_history=True)
    with on_path(path):
        out, history = public(q, k, v, return_history=True)
    assert truth[1].max() > 65_504 if operator == "selective" else truth[1].min() < 1e-9
    assert error(out, truth[0]) < 5e-3
    assert error(history, truth[1]) < 1e-4
