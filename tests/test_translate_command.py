import io

import pytest

from heedful import loading
from heedful.cli import main
from tests.scripted_translator import Scripted


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    models = {"en-fr": Scripted(), "fr-en": Scripted(lambda sentence: "Back.", [("fr", "en")])}
    monkeypatch.setattr(loading, "shipped", lambda kind: list(models))
    monkeypatch.setattr(loading, "load", lambda source, *_: models[source])
    monkeypatch.chdir(tmp_path)

    def run(*words, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main(["translate", *words])
        out, err = capsys.readouterr()
        return err if status else out

    return run


def test_each_argument_is_a_line_and_finds_its_direction(run):
    assert run("Where is it?", "Il fait beau.") == "⟨Where is it⟩?\nBack.\n"
    assert run("--model", "en-fr", "Il fait beau.") == run("-s", "en", "Il fait beau.") == "⟨Il fait beau⟩.\n"


def test_standard_input(run):
    assert run(stdin=b"\xef\xbb\xbfI want to\r\ngo home.") == "⟨I want to\ngo home⟩."
    assert run("-", "--format", "lines", stdin=b"I want to\ngo home.\n") == "⟨I want to⟩\n⟨go home⟩.\n"


def test_files_and_their_formats(run, tmp_path):
    for name in ("a.txt", "b.HTML"):
        (tmp_path / name).write_text("Fish & chips")
    assert run("-t", "fr", "-f", "a.txt", "-f", "b.HTML", "-o", "out.txt") == ""
    assert (tmp_path / "out.txt").read_text("utf-8") == "⟨Fish & chips⟩\n⟨Fish &amp; chips⟩\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.txt"], "write --file a.txt"),
        (["-f", "missing.txt"], "missing.txt"),
        (["-f", "latin.txt"], "latin.txt, line 2: not UTF-8"),
        (["-f", "a.txt", "-o", "./a.txt"], "would replace its original"),
        (["Go.", "-o", "nowhere/a.txt"], "there is no folder nowhere"),
        (["Go.", "-o", "a.txt", "-t", "de"], "the pairs are en-fr, fr-en"),
        (["Go.", "--beam-size", "0"], "from 1 to 16"),
    ],
)
def test_a_mistake_gets_one_line_and_loses_nothing(run, tmp_path, words, message):
    (tmp_path / "a.txt").write_text("Go.")
    (tmp_path / "latin.txt").write_bytes(b"Oui\n\xe9t\xe9")
    (line,) = run(*words).splitlines()
    assert message in line
    assert (tmp_path / "a.txt").read_text() == "Go."
