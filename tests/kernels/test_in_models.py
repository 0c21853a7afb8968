"""The operators inside what people wrap their models in."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from heedful.bench.cases import share_alive
from tests.kernels.harness import DEVICE, OPERATORS, PATHS, assert_accurate, error, normal, on_path, with_gradients

pytestmark = pytest.mark.parametrize("operator", OPERATORS)


@pytest.mark.parametrize("path", PATHS)
def test_compiled_whole_with_autocast_and_checkpointing(operator, path):
    def layer(q, k, v):
        with torch.autocast(DEVICE, torch.bfloat16):
            return checkpoint(OPERATORS[operator][0], q.float(), k, v, use_reentrant=False)

    torch.compiler.reset()
    with on_path(path):
        compiled = torch.compile(layer, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
        for length in 150, 90:  # the second makes the length symbolic
            assert_accurate(operator, *normal(1, 2, length, 64, torch.bfloat16), compiled)
        assert_accurate(operator, *normal(1, 2, 90, 64, torch.bfloat16), layer)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_custom_operator_is_declared_as_it_behaves(operator, dtype):
    pytest.importorskip(f"heedful.kernels.{operator}.fused")
    q, k, v = (x.requires_grad_() for x in normal(1, 4, 40, 64, dtype, kv_heads=2))
    history = torch.zeros((1, 40) if operator == "selective" else (1, 4, 40), device=DEVICE)
    rest = (
        (None, None, 1 / 8, 1 / 8, None, history, True, True, True, True)
        if operator == "selective"
        else (history, 1 / 8, True)
    )
    checks = "test_autograd_registration", "test_faketensor"
    custom = getattr(torch.ops.heedful, operator).default
    torch.library.opcheck(custom, (q, k, v, *rest), test_utils=checks)
    custom(q, k, v, *rest)[0].sum().backward()  # PyTorch refuses gradients that share memory
    assert all(x.grad.isfinite().all() for x in (q, k, v))


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_inputs(operator):
    """Capturing fails on any wait for the device. Which keys are alive differs between capture and replay."""
    public, shape = OPERATORS[operator][0], (1, 2, 3000, 64)
    inputs, other = (share_alive(share, shape, torch.bfloat16, "cuda") for share in (0.05, 0.9))
    d_out = torch.randn_like(inputs[0])
    expected, graph = with_gradients(public, other, d_out), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = with_gradients(public, inputs, d_out)
    for old, new in zip(inputs, other, strict=True):
        old.copy_(new)
    graph.replay()
    assert all(error(ours, eager.double()) < 5e-3 for ours, eager in zip(got, expected, strict=True))
