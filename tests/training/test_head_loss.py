import pytest
import torch
from torch.nn.functional import cross_entropy

from heedful.training.lm import head_loss as module
from heedful.training.lm.head_loss import IGNORED, head_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # without a GPU, Triton's interpreter runs the kernel


@pytest.mark.parametrize(("fused", "vocab_size"), [(False, 301), (True, 301), (True, 8192), (True, 9001)])
def test_the_loss_and_its_gradients_are_cross_entropys(monkeypatch, fused, vocab_size):
    monkeypatch.setattr(module, "is_fused", lambda _: fused)
    monkeypatch.setattr(module, "ROWS", 4)
    torch.manual_seed(0)
    inputs = [torch.randn(rows, 16, device=DEVICE, requires_grad=True) for rows in (12, vocab_size)]
    targets = torch.tensor([0, IGNORED, vocab_size - 1, *range(1, 300, 40), IGNORED], device=DEVICE)
    found, wanted = (
        head_loss(*inputs, targets),
        cross_entropy(inputs[0] @ inputs[1].T, targets, reduction="none").mean(),
    )
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(3 * found, inputs), torch.autograd.grad(3 * wanted, inputs))


def test_only_a_chunk_of_logits_is_ever_made(monkeypatch):
    monkeypatch.setitem(module.CHUNK, "cpu", 16 * 1000)
    features, head = (torch.randn(rows, 8, requires_grad=True) for rows in (500, 1000))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        head_loss(features, head, torch.zeros(500, dtype=torch.int64)).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 4 * 16 * 1000
