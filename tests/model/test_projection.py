from itertools import combinations_with_replacement, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heedful.model.translation.projection import FORBIDDEN, divide, word_attention, words_of


@given(st.integers(1, 6), st.integers(2, 4), st.integers(0, 1000))
def test_divide_finds_the_best_of_all_divisions(words, runs, seed):
    rng = np.random.default_rng(seed)
    affinity, filled, barred = (
        rng.random((words, runs)),
        rng.random(runs) < 0.5,
        rng.random((runs - 1, words + 1)) < 0.3,
    )

    def score(gaps):
        spans = list(enumerate(pairwise([0, *gaps, words])))
        faults = (
            sum(filled[run] and start == stop for run, (start, stop) in spans) + barred[range(runs - 1), gaps].sum()
        )
        return sum(affinity[start:stop, run].sum() for run, (start, stop) in spans) - FORBIDDEN * faults

    gaps = divide(affinity, filled.tolist(), barred)
    assert gaps == sorted(gaps)
    assert score(gaps) == pytest.approx(max(map(score, combinations_with_replacement(range(words + 1), runs - 1))))


def test_tokens_are_matched_to_the_text_past_a_prefix_and_special_tokens():
    source_tokens = [" translate", " to", " French", ":", " to", " ca", "ts", "</s>"]
    weights = np.zeros((4, 8))
    weights[0, 5] = weights[1, 6] = weights[2, 4] = weights[3, 7] = 1
    alignment = source_tokens, [" ch", "ats", " à", "</s>"], weights
    found = word_attention(lambda *_: alignment, "to cats", "chats à", words_of("chats à"))
    assert found[0, 3:].sum() > 0.85
    assert found[1, :2].sum() > 0.85
