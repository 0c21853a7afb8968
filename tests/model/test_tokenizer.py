import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from heedful.model.errors import InputError
from heedful.model.tokenizer import Tokenizer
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
