import json

import pytest
import torch

import heedful
from heedful.cli import main
from heedful.training.convert import run
from heedful.training.convert.recipe import ConvertRecipe
from tests.foreign import save_hugging_face
from tests.training.convert.conftest import QUICK
from tests.training.interrupts import interrupted_at


@pytest.fixture(autouse=True)
def few_trials(monkeypatch):
    monkeypatch.setattr(run, "TRIALS", 56)


def convert(model, book, out, *more):
    settings = [word for setting in QUICK for word in ("--set", setting)]
    return main(["convert", *map(str, [model, "--data", book, "--out", out, "--device", "cpu", *settings, *more])])


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_it_gives_an_adapter_that_holds_the_share_and_a_report(family, book, tmp_path, capsys):
    save_hugging_face(tmp_path / "base", family)
    assert convert(tmp_path / "base", book, tmp_path / "out", "--keep", "30%") == 0
    assert "top-1 agreement" in capsys.readouterr().out and (tmp_path / "out/report.md").exists()
    gaps = json.loads((tmp_path / "out/report.json").read_text())["results"]["converted"]["gaps"]
    assert {"text", "code", "far copy"} <= set(gaps)
    assert gaps["text"]["shares"]["256"] == pytest.approx(0.3, abs=0.04)

    model = heedful.load(tmp_path / "out")
    model(torch.tensor([model.encode(book.read_text())[:256]]), cache := model.new_cache(256))
    cache.evict()
    assert cache.kept * model.config.entry_share == pytest.approx(0.3, abs=0.05)


def test_an_interrupted_run_resumes_exactly_and_can_be_evaluated(llama, book, tmp_path, capsys):
    often = "--set", "schedule.save_every=2"
    with interrupted_at(ConvertRecipe, 3):
        assert convert(llama, book, tmp_path / "a", *often) == 130
    assert convert(llama, book, tmp_path / "a", "--keep", "0.2") == 1
    assert "holds a run with keep=0.1" in capsys.readouterr().err
    assert convert(llama, book, tmp_path / "a", *often) == convert(llama, book, tmp_path / "b") == 0
    assert "resuming at step 2" in capsys.readouterr().out
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()

    words = "--model", tmp_path / "a", "--data", book, "--out", tmp_path / "c", "--windows", 2, "--trials", 1
    assert main(["eval", "conversion", "--baselines", "--curve", "--device", "cpu", *map(str, words)]) == 0
    report = json.loads((tmp_path / "c/conversion.json").read_text())
    assert list(report["results"]) == ["original", "converted", "sinks + window", "H2O"]
    most, *_, least = report["curves"]["converted"]
    assert most["shares"]["256"] > 0.4 > 0.1 > least["shares"]["256"] and most["kl"] < least["kl"]
    assert (tmp_path / "c/conversion.png").exists()


def test_what_cannot_work_is_refused_before_training(llama, book, tmp_path, capsys):
    (short := tmp_path / "short.txt").write_text("Too little.\n" * 20)
    cases = {
        "softmax attention": ("selective", book, tmp_path / "out"),
        "bring more": (llama, short, tmp_path / "out"),
        "at most 256 tokens": (llama, book, tmp_path / "out", "--set", "context=512"),
        "not a training run": (llama, book, llama),
        "needs a language model": ("bags", book, tmp_path / "out"),
    }
    for problem, arguments in cases.items():
        assert convert(*arguments) == 1 and problem in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert main(["eval", "conversion", "--model", str(llama), "--data", str(book)]) == 1
    assert "not a converted model" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        convert(llama, book, tmp_path / "out", "--keep", "10")
