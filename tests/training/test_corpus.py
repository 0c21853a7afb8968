import bz2
import gzip
import json
import shutil
import tarfile
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heedful import InputError
from heedful.model.text import textfile
from heedful.training.lm import batches, scoring, tokens
from heedful.training.lm.corpus import read_documents, read_named
from heedful.training.lm.tokens import prepare
from tests.tiny import TEXT, tiny_lm, tiny_tokenizer


def json_lines(documents, **options):
    return "".join(json.dumps({"id": 7, "text": text}, **options) + "\n" for text in documents).encode()


def documents_in(ids):
    parts = np.split(ids, np.flatnonzero(ids == tiny_tokenizer().eos) + 1)
    assert not len(parts.pop())
    return [tiny_tokenizer().decode(part.tolist()) for part in parts]


def test_files_folders_and_archives_give_the_same_documents(tmp_path, capsys):
    books = tmp_path / "books"
    (books / "more").mkdir(parents=True)
    (books / "a.TXT").write_bytes(b"\xef\xbb\xbfCaf\xc3\xa9\r\nopen\r\n")
    (books / "b.jsonl.gz").write_bytes(gzip.compress(json_lines(["Second"])))
    (books / "more/c.md.bz2").write_bytes(bz2.compress(b"Third"))
    for junk in "._a.txt", "cover.png", "empty.txt":
        (books / junk).write_bytes(b"" if junk == "empty.txt" else b"\0\5\xff")
    archives = [shutil.make_archive(tmp_path / "all", kind, books) for kind in ("zip", "xztar", "tar")]
    archives += "all.zip.gz", shutil.copy(tmp_path / "all.tar", tmp_path / "unpacked-by-a-browser.tar.gz")
    (tmp_path / "all.zip.gz").write_bytes(gzip.compress((tmp_path / "all.zip").read_bytes()))
    (books / "more").rename(tmp_path / "elsewhere")
    (books / "more").symlink_to(tmp_path / "elsewhere")
    named = [books / "a.TXT", books / "b.jsonl.gz", books / "more"]
    for paths in [books], named, *([tmp_path / it] for it in archives):
        assert read_documents(paths) == ["Café\nopen\n", "Second", "Third"]
    assert "1 × '.png'" in capsys.readouterr().err


def test_links_lose_no_file_and_never_loop(tmp_path):
    """git-annex and the Hugging Face cache keep the content under names that are not read."""
    for store, text in (".git", "First"), ("blobs", "Second"):
        (tmp_path / store).mkdir()
        (tmp_path / store / "5f3a").write_text(text)
        (tmp_path / f"the-{text}.txt").symlink_to(tmp_path / store / "5f3a")
        (tmp_path / f"loop-{text}").symlink_to(tmp_path)
    assert read_documents([tmp_path]) == ["First", "Second"]
    (tmp_path / "gone.txt").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"gone\.txt can't be read"):
        prepare([tmp_path], None, tiny_tokenizer())


def test_each_json_line_is_a_document(tmp_path):
    first = b"\xef\xbb\xbf" + json_lines(["up\u2028down\n", None, " "], ensure_ascii=False).replace(b"\n", b"\r\n")
    (path := tmp_path / "joined.jsonl").write_bytes(first + b"\n" + first + json_lines(["🦉"]).strip())
    found = [(name.removeprefix(f"{path}, line "), text) for name, text in read_named([path])]
    assert found == [("1", "up\u2028down\n"), ("5", "up\u2028down\n"), ("8", "🦉")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.txt", b"one\ncaf\xe9", "latin.txt, line 2: not UTF-8"),
        ("late.txt", b"line\n" * 300_000 + b"\xe9", "late.txt, line 300001: not UTF-8"),
        ("wide.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("blank.txt", b" \n", "found no text"),
        ("cut.txt.gz", gzip.compress(b"text" * 99)[:-9], "cut.txt.gz can't be read"),
        ("fake.zip", b"text", "fake.zip can't be read"),
        ("fake.tar.xz", b"text", "fake.tar.xz can't be read"),
        ("cut.jsonl", json_lines(TEXT)[:-9], "cut.jsonl, line 3: not one JSON object a line"),
        ("deep.jsonl", b"[" * 100_000, "deep.jsonl, line 1: not one JSON object a line"),
        ("array.json", b'[{"text": "a"}]', "line 1: expected one object a line"),
        ("code.jsonl", b'{"content": "a"}', """no "text" field, only \\['content'\\]"""),
        ("list.jsonl", json_lines([["a"]]), '"text" must be a string'),
        ("half.jsonl", json_lines(["a\ud83e"]), "line 1: .* lone surrogate at character 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    for read in read_documents, lambda paths: prepare(paths, None, tiny_tokenizer()):
        with pytest.raises(InputError, match=message):
            read([tmp_path / name])


def test_a_bad_member_is_named_with_its_archive(tmp_path):
    (tmp_path / "bad.txt").write_bytes(b"\xe9")
    with tarfile.open(tmp_path / "books.tar", "w") as archive:
        archive.add(tmp_path / "bad.txt", "in/bad.txt")
    with pytest.raises(InputError, match=r"books\.tar/in/bad\.txt, line 1"):
        read_documents([tmp_path / "books.tar"])


@given(st.lists(st.text("é \n", max_size=90).map("ab".__add__), min_size=1, max_size=5), st.integers(1, 9))
def test_holding_out_loses_and_repeats_nothing(documents, block):
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(textfile, "BLOCK", block):
        for number, text in enumerate(documents):
            Path(folder, f"{number}.txt").write_text(text)
        corpus = prepare([Path(folder)], None, tiny_tokenizer(), Path(folder, ".cache"))
    train, valid = documents_in(corpus.train), documents_in(corpus.valid)
    assert documents in (train + valid, [*train[:-1], train[-1] + valid[0], *valid[1:]])
    assert len("".join(valid)) == corpus.characters["valid"] == max(1, int(len("".join(documents)) * 0.02))


def test_tokens_are_reused_until_a_file_changes_or_they_are_damaged(tmp_path):
    (path := tmp_path / "a.txt").write_text("\n".join(TEXT * 9))
    first = prepare([path], None, 300, cache := tmp_path / "cache")
    with mock.patch.object(tokens, "Spool", side_effect=AssertionError("the text was read again")):
        assert prepare([path], None, 300, cache).digest == first.digest
        assert prepare([path], None, first.tokenizer, cache).digest == first.digest
    next(cache.glob("*/*.train")).write_bytes(b"")
    assert prepare([path], None, 300, cache).digest == first.digest
    path.write_text(path.read_text().replace("red", "tan"))
    assert prepare([path], None, 300, cache).digest != first.digest
    assert len(list(cache.glob("*/*.train"))) == 1


@pytest.mark.parametrize("name", ["big.txt.gz", "big.jsonl.gz"])
def test_no_file_is_ever_held_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(textfile, "BLOCK", 4000)
    monkeypatch.setattr(tokens, "BLOCK", 4000)
    monkeypatch.setattr(tokens, "THREADS", 2)
    (path := tmp_path / name).write_bytes(gzip.compress(text := json_lines([" ".join(TEXT * 9)] * 1000)))
    tokenizer = tiny_tokenizer()
    tracemalloc.start()
    corpus = prepare([path], None, tokenizer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(text) / 3
    assert peak < corpus.train.nbytes


@given(st.lists(st.sampled_from(["a", "an", *TEXT]), min_size=1, max_size=5), st.integers(1, 20), st.booleans())
def test_validation_windows_are_those_of_the_evaluation(documents, length, bos):
    model, eos = tiny_lm(layers=1, bos=bos), tiny_tokenizer().eos
    ids = np.array([token for text in documents for token in (*model.tokenizer.encode(text), eos)])
    found = batches.spread(ids, eos, length, int(not bos), 10**6)
    assert [window.tolist() for window in found] == [it.tolist() for it in scoring.cut(model, documents, length)]
