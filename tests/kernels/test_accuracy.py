"""Both operators, by both paths, against the float64 definition."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from heedful.bench.cases import share_alive
from heedful.kernels.softmax import softmax_attention
from tests.kernels.harness import BAR, DEVICE, OPERATORS, PATHS, assert_accurate, error, errors, normal, on_path

pytestmark = [pytest.mark.usefixtures("small_chunks"), pytest.mark.parametrize("operator", OPERATORS)]
every_dtype = pytest.mark.parametrize("dtype", BAR, ids=str)


@pytest.fixture(params=PATHS, autouse=True)
def path(request):
    with on_path(request.param):
        yield


@every_dtype
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "length", "head_dim"),
    [(1, 2, 2, 1, 64), (2, 2, 2, 63, 16), (1, 4, 2, 130, 32), (1, 3, 1, 257, 64), (1, 2, 2, 77, 100)],
)
def test_awkward_shapes(operator, dtype, batch, heads, kv_heads, length, head_dim):
    assert_accurate(operator, *normal(batch, heads, length, head_dim, dtype, kv_heads))


@every_dtype
@pytest.mark.parametrize("share", [0.1, 1])
def test_keys_that_stay_alive_across_chunks(operator, dtype, share):
    assert_accurate(operator, *share_alive(share, (2, 2, 530, 64), dtype, DEVICE))


@pytest.mark.parametrize("layout", ["fused", "transposed", "every other", "expanded", "offset"])
def test_strided_inputs(operator, layout):
    fused = normal(2, 70, 3 * 2, 64)[0]  # [batch, length, q k v × heads, head_dim]
    views = [part.transpose(1, 2) for part in fused.chunk(3, 2)]
    q, k, v = {
        "fused": views,
        "transposed": [x.mT.contiguous().mT for x in views],
        "every other": [x[..., ::2] for x in views],
        "expanded": [x[:1].expand(2, -1, -1, -1) for x in views],
        "offset": [x[..., 1:33] for x in views],
    }[layout]
    assert_accurate(operator, q, k, v)


def in_pieces(public, sizes):
    """The operator as a cache would call it: each piece continues from the history of the one before."""

    def call(q, k, v):
        outs, history, stop = [], None, 0
        for piece in q.split(sizes, 2):
            stop += piece.shape[2]
            out, history = public(piece, k[:, :, :stop], v[:, :, :stop], history=history, return_history=True)
            outs.append(out)
        call.history = history
        return torch.cat(outs, 2)

    return call


def true_history(operator, q, k):
    reference, q, k = OPERATORS[operator][1], q.double(), k.double()
    return reference.history(q, k)[:, 0, -1] if operator == "selective" else reference.demand(q, k).sum(2)


@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(sizes=st.lists(st.integers(1, 290), min_size=2, max_size=3), share=st.sampled_from([0.05, 0.5]))
def test_continuing_from_a_history_equals_one_call(operator, sizes, share):
    sizes = [*sizes, 1, 3]
    q, k, v = share_alive(share, (1, 2, sum(sizes), 64), torch.float32, DEVICE)
    public, reference = OPERATORS[operator]
    call = in_pieces(public, sizes)
    assert error(call(q, k, v), reference.attention(q.double(), k.double(), v.double())) < 1e-4
    assert call.history.dtype == torch.float32
    assert error(call.history, true_history(operator, q, k)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_gradients_flow_through_the_history(operator, dtype):
    q, k, v = share_alive(0.3, (1, 2, 340, 64), dtype, DEVICE)
    assert_accurate(operator, q, k, v, in_pieces(OPERATORS[operator][0], [297, 1, 42]))


def hostile(case, dtype):
    q, k, v = normal(1, 2, 300, 64)
    if case == "large logits":  # demands far below float16's range
        q *= 8
    elif case == "sink":
        q[..., 0], k[..., 0] = 8, 0
        k[:, :, 0, 0] = 12
    elif case == "voted down, then wanted":  # F reaches about 100, and then head 1's logit makes up for it
        q[..., :2], k[..., :2] = 0, 0
        k[:, 0, 5::9, 2:] = 0
        k[:, 0, 5::9, 0], k[:, 1, 5::9, 1] = 7.3, 20
        q[:, 0, 200:211, 0], q[:, 1, 211:, 1] = 10.1, 41
    return q.to(dtype), k.to(dtype), v.to(dtype)


@every_dtype
@pytest.mark.parametrize("case", ["large logits", "sink", "voted down, then wanted"])
def test_hostile_inputs(operator, case, dtype):
    """Under a sink the true gradients almost cancel, so they are held to what PyTorch's own attention manages."""
    (public, reference), inputs = OPERATORS[operator], hostile(case, dtype)
    found, peer = errors(public, reference.attention, *inputs), errors(softmax_attention, softmax_attention, *inputs)
    assert found.pop("out") <= BAR[dtype]
    assert all(found[name] <= max(2e-2, 2 * peer[name]) for name in found), (found, peer)


@every_dtype
def test_huge_logits_neither_overflow_nor_leak_the_future(operator, dtype):
    q, k, v = normal(1, 2, 200, 64, dtype)
    q, k = q * 400, k * 400  # logits and votes far beyond 65,504
    public, reference = OPERATORS[operator]
    out = public(q, k, v)
    assert error(out, reference.attention(q.double(), k.double(), v.double())) < 5e-3
    k[:, :, 150:], v[:, :, 150:] = k[:, :, 150:] * 2, 1000
    assert error(public(q, k, v)[:, :, :150], out[:, :, :150].double()) < 1e-3
