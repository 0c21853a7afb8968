import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import heedful
from heedful.training.convert import code, conversations, planting, topics
from heedful.training.evals import facts
from tests.tiny import tiny_lm
from tests.training.evals.conftest import prose


@pytest.fixture(scope="module")
def text():
    tokenizer = tiny_lm().tokenizer
    return tokenizer, np.array(tokenizer.encode(prose(800)))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(256, 2000), st.integers(0, 12), st.booleans())
def test_planting_keeps_the_length_and_the_vocabulary(text, seed, length, count, copies):
    tokenizer, tokens = text
    window = planting.Inventor(*text).plant(tokens[:length], count, copies, np.random.default_rng(seed))
    assert window.shape == (length,) and 0 <= window.min() <= window.max() < len(tokenizer)


@pytest.mark.parametrize("seed", range(8))
def test_a_fact_is_planted_twice(text, seed):
    inventor, (tokenizer, tokens) = planting.Inventor(*text), text
    fact = planting.Fact("it", "Its number was 5710.", "5710")
    inventor.fact = lambda rng: fact
    window = inventor.plant(tokens[:1000], 1, False, np.random.default_rng(seed))
    assert tokenizer.decode(window.tolist()).count(fact.sentence) == 2


def test_training_has_none_of_the_evaluations_wording():
    written = [value for module in (planting, topics) for name, value in vars(module).items() if name.isupper()]
    ours = str([value for value in written if isinstance(value, tuple)]).lower()
    assert "{thing}" in ours and "volcanoes" in ours
    for theirs in ("secret", "pass key", "passkey", "of {name} is", *facts.NAMES, *facts.FILLER):
        assert theirs.lower() not in ours


def test_held_out_code_is_in_other_modules():
    training, held = (code.source_files(held_out) for held_out in (False, True))
    assert len(training) > len(held) > 10 and not set(training) & set(held)
    assert len({path.parent for path in training} & {path.parent for path in held}) == 1  # the library's own folder


def test_conversations_are_written_once_and_woven_in_order(original):
    tokens = np.array(original.tokenizer.encode(prose(100)))
    threads = conversations.write_threads(original, heedful.Engine, tokens, tokens, 3, 256, held_out=False)
    assert [len(thread) for thread in threads] == [3, 3, 3]
    assert conversations.write_threads(original, None, tokens, tokens, 3, 256, held_out=False) == threads

    recall = [("Mine is 7.", "Noted."), ("What is mine?", "7.")]
    ids, turns = conversations.weave(original, threads, 3000, np.random.default_rng(0), [recall])
    assert ids == original.encode_chat(conversations.messages(turns))[:3000] and len(ids) == 3000
    assert turns.index(recall[0]) < turns.index(recall[1])


def test_opening_facts_are_marked_at_the_end_of_their_values(text):
    inventor, (tokenizer, tokens) = planting.Inventor(*text), text
    inventor.fact = lambda rng: planting.Fact("it", "It is 5710, by the way.", "5710")
    window, marks = inventor.open_with_facts(tokens[:2000], np.random.default_rng(0))
    assert len(window) == 2000 and len(marks) > 2 and marks[-1] < 400
    assert all(tokenizer.decode(window[: mark + 1].tolist()).endswith("It is 5710") for mark in marks)
