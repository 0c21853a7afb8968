import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from heedful.bench.cases import share_alive
from tests.kernels.harness import DEVICE, OPERATORS, error, normal, on_path

pytestmark = pytest.mark.parametrize("operator", OPERATORS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q[0], k[0], v[0]), "expected q"),
        (lambda q, k, v: (q, k, v[..., :8]), "expected q"),
        (lambda q, k, v: (q[:, :3], k[:, :2], v[:, :2]), "multiple of the key heads"),
        (lambda q, k, v: (q, k[:, :, :5], v[:, :, :5]), "more queries than keys"),
        (lambda q, k, v: (q[:, :, :5], k, v), "3 keys precede the first query, so history must be"),
        (lambda q, k, v: (q[:, :, :0], k, v), "empty"),
        (lambda q, k, v: (q.half(), k, v), "one floating-point type"),
        (lambda *all: [x.long() for x in all], "one floating-point type"),
        (lambda *all: [x.repeat(1, 1, 1, 16) for x in all], "at most 128"),
    ],
)
def test_bad_inputs_are_explained(operator, change, message):
    with pytest.raises(ValueError, match=message):
        OPERATORS[operator][0](*change(*normal(1, 4, 8, 16)))


def test_autocast_sets_the_type_and_leaves_the_sums_in_float32(operator):
    public, reference = OPERATORS[operator]
    q, k, v = normal(1, 2, 200, 64, torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        out, history = public(q.float(), k, v, return_history=True)
    assert (out.dtype, history.dtype) == (torch.bfloat16, torch.float32)
    assert error(out, reference.attention(q.double(), k.double(), v.double())) < 5e-3


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x)), 0)
        return result


def test_the_pytorch_path_never_holds_a_square_matrix(operator):
    length, saved = 2048, {}
    q, k, v = (x.requires_grad_() for x in normal(1, 1, length, 16))

    def remember(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 4
        return tensor

    with on_path("pytorch"), torch.autograd.graph.saved_tensors_hooks(remember, lambda x: x), LargestTensor() as seen:
        OPERATORS[operator][0](q, k, v)
    assert 0 < seen.elements <= length**2 / 8
    assert 0 < sum(saved.values()) <= length**2 / 8


def test_it_runs_without_triton(operator):
    program = f"""
import sys; sys.modules["triton"] = None
import torch, heedful.ops
x = torch.randn(1, 2, 300, 16, requires_grad=True)
heedful.ops.{operator}_attention(x, x, x).sum().backward()
assert x.grad.isfinite().all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_long_inputs_without_gradients(operator):
    """On a CPU dilution then takes its heads one by one."""
    public, reference = OPERATORS[operator]
    q, k, v = share_alive(0.8, (1, 4, 1300, 64), torch.float32, DEVICE)
    k, v = k[:, :2], v[:, :2]
    _, history = public(q[:, :, :1100], k[:, :, :1100], v[:, :, :1100], return_history=True)
    truth = reference.attention(q.double(), k.double(), v.double())
    assert error(public(q, k, v), truth) < 1e-4
    assert error(public(q[:, :, 1100:], k, v, history=history), truth[:, :, 1100:]) < 1e-4
