from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from heedful.kernels.dilution.op import dilution_attention
from heedful.kernels.linear import gated_linear, linear
from heedful.kernels.packed import fits_half, pack
from heedful.kernels.softmax import causal_logits, mix_values, softmax_attention


@given(st.lists(st.integers(0, 37), max_size=2), st.booleans())
def test_it_equals_pytorchs_for_any_leading_shape(leading, trains):
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(*leading, 48, generator=generator)[..., ::2], torch.randn(7, 24, generator=generator)
    out = linear(x, weight.requires_grad_(trains))
    torch.testing.assert_close(out, x @ weight.T)
    assert (out.grad_fn is not None) == trains


@given(st.lists(st.integers(1, 37), min_size=1, max_size=2), st.booleans(), st.sampled_from(["AVX2", "AVX512"]))
def test_the_fused_gate_is_swiglu(leading, biased, capability):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(*leading, 24), torch.randn(14, 24) / 4, torch.randn(14) if biased else None
    gate, value = torch.nn.functional.linear(x, weight, bias).chunk(2, -1)
    with patch("heedful.kernels.linear.CAPABILITY", capability):
        torch.testing.assert_close(gated_linear(x, weight, bias), gate * gate.sigmoid() * value)


@pytest.mark.parametrize(
    ("stored", "scale", "halved"),
    [
        (torch.bfloat16, 0.1, True),
        (torch.float32, 0.1, False),
        (torch.bfloat16, 1e-6, False),
        (torch.bfloat16, 1e5, False),
    ],
)
def test_packing_keeps_float32s_accuracy(stored, scale, halved):
    torch.manual_seed(0)
    weight, bias = (torch.randn(171, 300) * scale).to(stored).float(), torch.randn(171) * scale
    assert fits_half(weight) == halved
    for x in torch.randn(1, 300), torch.randn(1, 19, 300):
        wanted = x.double() @ weight.double().T + bias
        assert (pack(weight, bias)(x) - wanted).norm() < 1e-6 * wanted.norm()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "queries", "keys"), [(9, 3, 201, 201), (2, 2, 230, 301), (4, 1, 17, 999)]
)
def test_softmax_attention_by_blocks_equals_its_definition(heads, kv_heads, queries, keys):
    torch.manual_seed(0)
    q, (k, v) = (
        torch.randn(2, queries, heads, 64).transpose(1, 2),
        torch.randn(2, 2, keys, kv_heads, 64).transpose(2, 3),
    )
    torch.testing.assert_close(softmax_attention(q, k, v), mix_values(causal_logits(q, k, 1 / 8).softmax(-1), v))


def test_softmax_attention_in_bfloat16_keeps_its_type_and_its_values():
    torch.manual_seed(0)
    q, k = torch.randn(1, 6, 300, 64).bfloat16(), torch.randn(1, 2, 400, 64).bfloat16()
    found, expected = softmax_attention(q, k, k), softmax_attention(q.double(), k.double(), k.double())
    torch.testing.assert_close(found, expected.bfloat16(), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(("heads", "kv_heads", "queries", "keys"), [(2, 2, 301, 301), (4, 2, 131, 700)])
def test_dilution_by_blocks_equals_the_path_with_gradients(heads, kv_heads, queries, keys):
    torch.manual_seed(0)
    q, (k, v) = 3 * torch.randn(2, heads, queries, 64), torch.randn(2, 2, kv_heads, keys, 64)
    history = torch.rand(2, heads, keys - queries) ** 8
    given = history.clone()
    found = dilution_attention(q, k, v, history=given, return_history=True)
    expected = dilution_attention(q.double(), k.double(), v.double(), history=history.double(), return_history=True)
    torch.testing.assert_close(found, expected, check_dtype=False, atol=2e-5, rtol=2e-5)
    assert torch.equal(given, history)
