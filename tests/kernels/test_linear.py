import torch
from hypothesis import given
from hypothesis import strategies as st

from heedful.kernels.linear import linear


@given(st.lists(st.integers(0, 37), max_size=2), st.booleans())
def test_it_equals_pytorchs_for_any_leading_shape(leading, trains):
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(*leading, 48, generator=generator)[..., ::2], torch.randn(7, 24, generator=generator)
    out = linear(x, weight.requires_grad_(trains))
    torch.testing.assert_close(out, x @ weight.T)
    assert (out.grad_fn is not None) == trains
