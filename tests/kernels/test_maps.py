"""Every view of every operator, by both paths, against the float64 definition."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from heedful.kernels.maps.chunked import ChunkedTrace
from heedful.kernels.maps.grid import Cells, Grid
from heedful.kernels.maps.op import new_trace
from heedful.kernels.maps.trace import ALIVE
from tests.definition import VIEWS, defined, drain, pooled
from tests.kernels.harness import DEVICE, PATHS, limit_for, normal, on_path

OPERATORS = ["selective", "dilution", "softmax"]


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    """Make a few hundred queries cross several marks, and a leg take several launches."""
    monkeypatch.setattr(ChunkedTrace, "LEAST_SPAN", 96)
    if DEVICE == "cpu":
        pytest.importorskip("triton")
    monkeypatch.setattr("heedful.kernels.maps.fused.FusedTrace.LEAST_SPAN", 160)
    monkeypatch.setattr("heedful.kernels.maps.fused.SCRATCH", 1)


def traced(path, operator, length, heads=4, kv_heads=2, head_dim=16, dtype=torch.float32):
    """Random keys die within a hundred positions, so every seventh is made to survive."""
    q, k, _ = normal(1, heads, length, head_dim, kv_heads=kv_heads)
    q[:, 0, :, 0], k[:, 0, :, 0] = 4, torch.where(torch.arange(length) % 7 == 3, -4.0, 2.0)
    q, k = q.to(dtype), k.to(dtype)
    bound = limit_for(q, k).item() if operator == "selective" else math.inf
    with on_path(path):
        return new_trace(operator, q[0], k[0], bound)


def assert_defined(trace, view, heads, grid, bar=1e-4):
    truth = pooled(defined(trace.operator, trace.q, trace.k, view)[heads], grid, view)
    torch.testing.assert_close(drain(trace.pooled(view, heads, grid)).double(), truth, atol=bar, rtol=bar / 10)


def deaths(trace):
    over = defined("selective", trace.q, trace.k, "history")[0] > trace.bound
    return torch.where(over.any(0), over.int().argmax(0), ALIVE)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_zoom_a_whole_map_and_another_zoom_match_the_definition(path, operator, view):
    trace = traced(path, operator, 333)
    assert_defined(trace, view, [3], Grid(range(170, 201), range(165, 177), 1))
    assert_defined(trace, view, [2, 0, 3], Grid(range(333), range(333), 100))  # the last cells are ragged
    assert_defined(trace, view, [1, 2], Grid(range(323, 333), range(5, 330), 70))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("operator", OPERATORS[:2])
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.bfloat16, 64), (torch.float16, 100)])
def test_half_precision(path, operator, dtype, head_dim):
    trace = traced(path, operator, 200, heads=3, kv_heads=1, head_dim=head_dim, dtype=dtype)
    assert_defined(trace, "weights", [0, 1, 2], Grid(range(200), range(200), 64), 2e-3)
    assert_defined(trace, "history", [1], Grid(range(190, 200), range(100, 104), 1), 1e-2)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("before", [None, "weights", "history"])
def test_keys_die_where_their_history_passes_the_bound(path, before):
    trace = traced(path, "selective", 333, heads=1, kv_heads=1)
    if before:
        drain(trace.pooled(before, [0], Grid(range(333 if before == "history" else 200), range(333), 333)))
    died_at = drain(trace.died_at())
    assert torch.equal(died_at, deaths(trace))
    assert 50 < (died_at == ALIVE).sum() < 150


@pytest.mark.parametrize("path", PATHS)
def test_dead_keys_are_skipped(path):
    trace = traced(path, "selective", 333)
    dead = (deaths(trace) != ALIVE) & (deaths(trace) < 160)
    trace.k[1, dead] = torch.nan  # heads 2 and 3 would show it; head 0 votes as before
    assert dead.sum() > 50
    assert drain(trace.pooled("weights", [2, 3], Grid(range(320, 333), range(333), 50))).isfinite().all()


@pytest.mark.parametrize("operator", OPERATORS[:2])
def test_jobs_can_take_turns_on_one_trace(operator):
    trace, grid = traced("pytorch", operator, 400), Grid(range(400), range(400), 7)
    slow, abandoned = (trace.pooled("weights", [1], grid) for _ in range(2))
    for _ in range(3):
        next(slow), next(abandoned), next(abandoned)
    assert_defined(trace, "weights", [0, 1], Grid(range(250, 300), range(400), 3))
    truth = pooled(defined(operator, trace.q, trace.k, "weights")[[1]], grid, "weights")
    torch.testing.assert_close(drain(slow).double(), truth, atol=1e-4, rtol=0)


def windows(length):
    return st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(lambda ends: range(*sorted(ends)))


@settings(max_examples=60)
@given(st.sampled_from(OPERATORS), st.sampled_from(VIEWS), st.integers(1, 600), st.data())
def test_any_window_and_pooling(operator, view, length, data):
    grid = Grid(data.draw(windows(length)), data.draw(windows(length)), data.draw(st.integers(1, length)))
    assert_defined(traced("pytorch", operator, length), view, [3, 0], grid)


@given(windows(40), windows(40), st.integers(1, 45), st.sets(st.integers(0, 39), min_size=1), st.integers(0, 40))
def test_cells_take_scattered_keys_in_any_tiles(queries, keys, pooling, present, cut):
    grid, present = Grid(queries, keys, pooling), torch.tensor(sorted(present))
    whole, cells = torch.zeros(2, 40, 40), Cells(grid, 2, torch.device("cpu"))
    whole[..., present] = torch.arange(2.0 * 40 * len(present)).view(2, 40, -1)
    cells.add(whole[:, :cut, present], 0, present)
    cells.add(whole[:, cut:, present], cut, present)
    torch.testing.assert_close(cells.finish("weights"), pooled(whole, grid, "weights"))
