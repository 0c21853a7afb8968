import json

import pytest
from PIL import Image

from heedful.cli import main
from tests.tiny import tiny_lm
from tests.training.evals.conftest import prose

NAMES = ["_plain", r"$\odd$ [name]"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_lm(layers=1).save(NAMES[0])
    tiny_lm("softmax", layers=2, bos=False, max_context=128).save(NAMES[1])
    (tmp_path / "text.txt").write_text(prose(60))
    return tmp_path


@pytest.mark.parametrize(
    "words", [["needle", "--lengths", "100", "--settings", "natural"], ["books", "--max-length", "1K"], ["loss"]]
)
def test_each_gives_a_table_json_and_a_plot(folder, capsys, words):
    assert main(["eval", *words, "--model", NAMES[0], "--model", NAMES[1], "--data", "text.txt", "--out", "a/b"]) == 0
    table = capsys.readouterr().out
    assert all(f"\n{name}  " in table for name in NAMES)
    assert list(json.loads((folder / f"a/b/{words[0]}.json").read_text())) == NAMES
    assert len(Image.open(folder / f"a/b/{words[0]}.png").getcolors(2**20)) > 100


def test_a_model_that_fails_is_named_and_the_others_are_kept(folder, capsys):
    words = ["eval", "loss", "--model", NAMES[0], "--model", NAMES[1], "--window", "200"]
    assert main([*words, "--data", "text.txt", "--out", "out"]) == 1
    assert f"{NAMES[1]}: the model reads at most 128" in capsys.readouterr().err
    assert list(json.loads((folder / "out/loss.json").read_text())) == NAMES[:1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["needle", "--settings", "natural"], "need --data"),
        (["needle", "--trials", "10000"], "at most 5600"),
        (["needle", "--trials", "5600", "--lengths", "1024K"], "trials times the sum of the lengths"),
        (["books", "--data", "text.txt", "--model", "bags"], "needs a language model"),
    ],
)
def test_bad_input_is_named(folder, capsys, words, message):
    assert main(["eval", *words]) == 1
    assert message in capsys.readouterr().err
