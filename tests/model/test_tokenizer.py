import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from heedful.model.errors import InputError
from heedful.model.text.tokenizer import Tokenizer
from tests.foreign import tokenizer_json
from tests.tiny import TEXT, tiny_tokenizer


@settings(max_examples=300)
@given(st.text() | st.text(" \t\r\n▁<s>/0xaethe\0\u2047\u2585"))
@example("  two  spaces\r\n\ttab ▁ <s> </s> <unk> <0x41> \ufeff\ufffd ﬁ 🦉 鬱\n\n")
def test_any_text_comes_back_unchanged(text):
    tokenizer = tiny_tokenizer()
    tokens = tokenizer.encode(text)
    assert tokenizer.decode(tokens) == text
    assert all(tokenizer.bytes_of(token) for token in tokens)


def test_it_learns_words_and_is_repeatable():
    tokenizer = tiny_tokenizer()
    assert len(tokenizer.encode(" the lantern")) == 2
    assert Tokenizer.train(TEXT * 4, 384).file == tokenizer.file


def test_an_alphabet_larger_than_the_vocabulary_falls_back_to_bytes():
    lines = ["".join(chr(0x4E00 + (7 * line + n) % 3000) for n in range(40)) for line in range(500)]
    tokenizer = Tokenizer.train(lines, 400)
    assert len(tokenizer) <= 400
    assert tokenizer.decode(tokenizer.encode(lines[-1])) == lines[-1]


def test_tokens_without_text_have_names():
    tokenizer = tiny_tokenizer()
    labels = [tokenizer.label(token) for token in [tokenizer.bos, *tokenizer.encode(" the\né")]]
    assert labels == ["<s>", " the", "\n", "<0xC3>", "<0xA9>"]


def test_a_lone_surrogate_is_refused():
    with pytest.raises(InputError, match="surrogate at character 2"):
        tiny_tokenizer().encode("ab\ud800")


@given(st.text().filter(lambda text: "▁" not in text))
def test_a_tokenizer_json_spells_any_text_and_spans_it(text):
    for kind, lead in ("byte level", ""), ("metaspace", " " * bool(text)):
        tokenizer = Tokenizer(tokenizer_json(kind))
        assert tokenizer.decode(tokenizer.encode(text)) == lead + text
    for tokenizer in Tokenizer(tokenizer_json()), tiny_tokenizer():
        spans = tokenizer.spans(text)
        assert [token for token, _, _ in spans] == tokenizer.encode_prompt(text)
        assert all(tokenizer.bytes_of(token) in text.encode()[start:stop] for token, start, stop in spans)


def test_special_tokens_are_read_only_when_asked_for():
    for tokenizer in Tokenizer(tokenizer_json()), tiny_tokenizer():
        assert tokenizer.decode(tokenizer.encode("a<s>")) == "a<s>"
        assert tokenizer.encode("a<s>", special=True) == [*tokenizer.encode("a"), tokenizer.bos]
        assert tokenizer.bos not in tokenizer.ordinary
        assert (tokenizer.bytes_of(9999), tokenizer.label(9999)) == (b"", "<9999>")


def test_a_damaged_tokenizer_json_is_named():
    with pytest.raises(InputError, match=r"tokenizer\.json is truncated"):
        Tokenizer(tokenizer_json()[:500])
