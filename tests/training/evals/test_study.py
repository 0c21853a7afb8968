import json
import shutil
from pathlib import Path

import pytest

from heedful.cli import main
from heedful.training.evals import needle
from heedful.training.study import run
from heedful.training.study.plan import RUNS
from heedful.training.study.questions import QUESTIONS
from heedful.training.study.record import read_records
from tests.training.evals.conftest import prose

SIZES = ["model.layers=1", "model.width=16", "model.hidden=16", "model.heads=1", "model.head_dim=8", "model.context=32"]
SIZES += ["schedule.steps=2", "batch_tokens=64"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study") / "texts"
    folder.mkdir()
    (folder / "first.txt").write_text(prose(900))
    (folder / "second.txt").write_text(prose(900, 1))
    return folder


def study(data, out, *more):
    words = ["study", "--data", data, "--out", out, "--preset", "tiny", "--tokenizer", "selective", "--lengths", 96]
    return main([*map(str, words), *(f"--set={size}" for size in SIZES), *map(str, more)])


@pytest.fixture(scope="module")
def whole(data):
    assert study(data, data.parent / "out") == 0
    return data.parent / "out"


@pytest.fixture
def carried(whole, tmp_path, monkeypatch):
    """The results without the checkpoints, and with one run missing."""
    monkeypatch.setattr("heedful.training.study.report.QUESTIONS", ())  # drawing is slow
    shutil.copytree(whole / "results", tmp_path / "results")
    (tmp_path / "results/dilution-1.json").unlink()
    return tmp_path


def test_twelve_different_runs_answer_five_questions(whole):
    records, report = read_records(whole), (whole / "report.md").read_text()
    assert len({record.training.weights for record in records.values()}) == 12
    assert [record.training.tokens for record in records.values()] == [128] * 10 + [256] * 2
    models = {name: record.terms.preset.model for name, record in records.items()}
    assert [name for name, model in models.items() if model.positions == "rope"] == ["softmax-rope-0", "softmax-rope-1"]
    assert [name for name, model in models.items() if not model.bos] == ["selective-no-bos-0"]
    for question, section in zip(QUESTIONS, report.split("\n## ")[1:], strict=True):
        assert (whole / f"{question.name}.png").stat().st_size > 10_000
        assert all((f"| {name} " in section) == (RUNS[name].arm.name in question.arms) for name in RUNS)


def test_the_manuals_report_is_that_of_its_results(tmp_path):
    kept = Path(__file__).parents[3] / "docs/study"
    shutil.copytree(kept / "results", tmp_path / "results")
    assert main(["study", "--out", str(tmp_path), "--report-only"]) == 0
    assert (tmp_path / "report.md").read_bytes() == (kept / "report.md").read_bytes()


def test_titles_say_what_was_trained_on(whole, data):
    _, first, second = (line.split("\t") for line in (whole / "titles.tsv").read_text().splitlines())
    sizes = [len(path.read_text()) for path in sorted(data.iterdir())]
    held = int(0.02 * sum(sizes))
    assert first == ["texts/first.txt", str(sizes[0]), "0"]
    assert second == ["texts/second.txt", str(sizes[1] - held), str(held)]


def test_it_resumes_from_the_results_alone(whole, data, carried, capsys):
    assert main(["study", "--out", str(carried), "--report-only"]) == 0
    assert "Still to run: dilution-1\n" in capsys.readouterr().out
    assert study(data, carried) == 0
    assert [path.name for path in (carried / "runs").iterdir()] == ["dilution-1"]
    assert read_records(carried)["dilution-1"].books == read_records(whole)["dilution-1"].books


@pytest.mark.parametrize("keep_weights", [True, False])
def test_an_interrupted_run_goes_on_only_with_its_own_weights(data, carried, monkeypatch, capsys, keep_weights):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(needle, "measure", interrupt)
        assert study(data, carried, "--runs", "dilution-1") == 130
    capsys.readouterr()
    if keep_weights:
        monkeypatch.setattr(run, "train_lm", interrupt)
    else:
        shutil.rmtree(carried / "runs")
    assert study(data, carried, "--runs", "dilution-1") == 0
    said = capsys.readouterr().out
    assert "12 of 12 runs" in said
    assert ("books: " in said) != keep_weights


def test_other_terms_and_damage_are_refused(data, carried, capsys):
    for more, message in (
        (["--set", "memory_loss=0.1"], "has memory_loss=0.0"),
        (["--valid", data / "first.txt"], "has other data"),
        (["--set", 'model.operators=["softmax"]'], "model.operators can't be set"),
    ):
        assert study(data, carried, *more) == 1
        assert message in capsys.readouterr().err
    (carried / "results/selective-1.json").write_text(json.dumps({"terms": 1}))
    assert study(data, carried) == 1
    assert "selective-1.json is damaged" in capsys.readouterr().err


def test_a_study_goes_on_with_less_memory(data, carried, capsys):
    assert study(data, carried, "--set", "micro_tokens=32") == 0
    assert "12 of 12 runs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("more", "message"), [(["--set", "model.width=8"], "model.width=8"), (["--lengths", 100], "lengths=[100]")]
)
def test_results_of_two_studies_make_no_report(data, carried, capsys, more, message):
    assert study(data, carried / "other", "--runs", "dilution-1", *more) == 0
    shutil.copy(carried / "other/results/dilution-1.json", carried / "results")
    assert main(["study", "--out", str(carried), "--report-only"]) == 1
    assert f"unlike selective-0, dilution-1 has {message}" in capsys.readouterr().err


def test_the_report_neither_joins_the_corpus_nor_replaces_another(data, tmp_path, capsys):
    assert study(data, data / "out") == 1
    assert "would become part of the corpus" in capsys.readouterr().err
    (tmp_path / "report.md").write_text("Mine.")
    assert study(data, tmp_path) == 1
    assert (tmp_path / "report.md").read_text() == "Mine."


def test_too_little_held_out_text_is_refused_before_training(data, tmp_path, capsys):
    assert study(data, tmp_path / "out", "--lengths", "8K") == 1
    assert "too few for a haystack" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
