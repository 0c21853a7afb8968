from hypothesis import given
from hypothesis import strategies as st

from heedful.serve.engine.detokenizer import Detokenizer

LETTERS = "ab é🦉"


@given(st.lists(st.binary(max_size=3)))
def test_pieces_join_up_to_the_whole_text_decoded(pieces):
    texts = Detokenizer()
    joined = "".join(map(texts.add, pieces)) + texts.add(b"", last=True)
    assert joined == b"".join(pieces).decode(errors="replace")


@given(st.text(LETTERS, min_size=20), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=4), st.integers(1, 9))
def test_the_text_is_the_shortest_start_that_ends_in_a_stop(text, stops, size):
    texts, content, joined = Detokenizer(stops), text.encode(), ""
    for first in range(0, len(content), size):
        if not texts.stopped:
            joined += texts.add(content[first : first + size])
    expected = next((text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    assert (joined, texts.stopped) == (expected or text, expected is not None)


@given(st.text(LETTERS, min_size=9), st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3), st.integers(1, 9))
def test_a_stop_that_is_cut_never_leaks_and_nothing_else_is_lost(text, stops, size):
    texts, content, joined = Detokenizer(stops, keep_stop=False), text.encode(), ""
    for first in range(0, len(content), size):
        if not texts.stopped:
            joined += texts.add(content[first : first + size], last=first + size >= len(content))
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert joined == (text[: min(found)[1]] if found else text)
