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


def test_sparse_gives_the_other_windows_from_one_string_to_as_many():
    counts = planted(count=400, sparse=True).any(2).sum(1) // 2
    full, few = sorted([counts[::2], counts[1::2]], key=sum, reverse=True)
    assert (len(counts), set(full)) == (400, {20})
    assert (few.min(), few.max()) == (1, 20)
    assert np.median(few) == pytest.approx(20**0.5, abs=1)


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


def test_a_loop_is_scored_only_within_its_strings():
    windows = np.zeros((2, 1200), np.int64)
    scored = plant_repeats(windows, TOKENS, ORDINARY, Repeats(late=0.2, loops=1), 1, np.random.default_rng(0))
    looped = windows.any(1)
    assert scored[~looped].all()
    slots, marks = windows[looped].reshape(-1, 12), scored[looped].reshape(-1, 12)
    strings = marks.any(1)
    assert set(np.unique(slots[strings], axis=0, return_counts=True)[1]) == {2}
    assert marks[strings].all()


def test_loops_wait_for_the_switch():
    assert np.array_equal(planted(progress=0, loops=1), planted(progress=0))
