import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heedful.training.lm.batches import PERIODS, plant_repeats
from heedful.training.lm.presets import Repeats

TOKENS, ORDINARY = np.arange(1000, 9000), np.arange(259, 9000)


def planted(seed=0, progress=1, count=4, length=1200, **fields):
    """The windows that got strings, cut into slots of 12. What is left of their own text is zero."""
    windows, repeats = np.zeros((count, length), np.int64), Repeats(**{"early": 0.2, "late": 0.2} | fields)
    plant_repeats(windows, TOKENS, ORDINARY, repeats, progress, np.random.default_rng(seed))
    return windows[windows.any(1)].reshape(-1, length // 12, 12)


@given(st.integers(0, 1000), st.booleans())
def test_strings_appear_twice_in_half_of_the_windows(seed, far):
    windows = planted(seed, far=far)
    assert len(windows) == 2
    for slots in windows:
        strings, counts = np.unique(slots, axis=0, return_counts=True)
        assert counts[strings.any(1)].tolist() == [2] * 20


def test_far_strings_all_appear_before_any_comes_again_and_often_open_the_window():
    windows = planted(count=200, late=0.02, far=True)
    for slots in windows:
        first, second = np.split(slots[slots.any(1)], 2)
        assert sorted(first.tolist()) == sorted(second.tolist())
    assert windows[:, 0].any(1).mean() == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("siblings", [0, 0.5])
def test_siblings_differ_in_a_few_tokens(siblings):
    strings = np.unique(planted(length=12000, siblings=siblings)[0], axis=0)
    same = (strings[:, None] == strings).sum(-1)
    has_sibling = ((same >= 6) & (same < 12)).any(1)
    assert has_sibling.mean() == pytest.approx(siblings, abs=0.15)


def test_a_loop_repeats_one_passage_around_its_strings():
    for window in planted(count=20, late=0.05, loops=1).reshape(10, -1):
        periodic = max((window[period:] == window[:-period]).mean() for period in range(1, PERIODS[1] + 1))
        assert window.all()
        assert 0.75 < periodic < 1


def test_loops_wait_for_the_switch():
    assert np.array_equal(planted(progress=0, loops=1), planted(progress=0))
