import bz2
import gzip
import re
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import heedful
from heedful.cli import main
from heedful.model.lm import LanguageModel
from heedful.training.lm import batches, scoring
from heedful.training.lm.corpus import hold_out, read_documents
from heedful.training.lm.recipe import LMRecipe
from tests.live import wait_until
from tests.tiny import TEXT, tiny_lm

SMALL = ["model.width=32", "model.hidden=32", "model.heads=2", "model.context=32", "batch_tokens=256"]


@pytest.fixture
def corpus(tmp_path):
    lines = np.random.default_rng(0).choice(TEXT, 600)
    (path := tmp_path / "corpus.txt").write_text("\n".join(lines))
    return path


def command(corpus, out, *settings, steps=40):
    fields = [*SMALL, f"schedule.steps={steps}", "schedule.validate_every=10", "schedule.save_every=10", *settings]
    options = [word for field in fields for word in ("--set", field)]
    return ["train", "lm", "--preset", "tiny", "--device", "cpu", "--data", str(corpus), "--out", str(out), *options]


@pytest.mark.parametrize("operator", ["selective", "dilution", "softmax"])
def test_it_learns_and_shows_its_progress(corpus, tmp_path, capsys, operator):
    export = ["--operator", operator, "--export", str(tmp_path / "small")]
    assert main([*command(corpus, tmp_path / "run"), *export]) == 0
    losses = [float(loss) for loss in re.findall(r"valid loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 4
    assert losses[-1] < 0.6 * losses[0]
    model = heedful.load(tmp_path / "small")
    assert model.config.operators == (operator,)
    assert scoring.score(model, scoring.cut(model, TEXT, 32)).loss < losses[0]


def test_a_killed_run_resumes_exactly(corpus, tmp_path):
    extras = "repeats.early=0.4", "repeats.late=0.4", "memory_loss=0.1", "curriculum=[[0.5, 16]]"

    def start(out):
        words = command(corpus, tmp_path / out, *extras, steps=120)
        return subprocess.Popen([sys.executable, "-m", "heedful", *words], stdout=subprocess.PIPE, text=True)

    with start("killed") as killed:
        wait_until((tmp_path / "killed/training.safetensors").exists, seconds=120)
        killed.kill()
    assert 0 < int(re.search(r"resuming at step (\d+)", start("killed").communicate()[0])[1]) < 120
    start("whole").communicate()
    assert (tmp_path / "killed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_other_settings_data_or_files_are_never_overwritten(corpus, tmp_path, capsys):
    run = tmp_path / "run"
    assert main(command(corpus, run, steps=10)) == 0
    before = (run / "model.safetensors").read_bytes()
    assert main(command(corpus, run, "matrix_lr=0.5", steps=10)) == 1
    assert "holds a run with matrix_lr=0.01" in capsys.readouterr().err
    assert main(command(corpus, run, "schedule.save_every=3", steps=10)) == 0
    (run / "training.safetensors").unlink()
    assert main(command(corpus, run, steps=10)) == 1
    assert "has lost its training.safetensors" in capsys.readouterr().err
    corpus.write_text(corpus.read_text()[100:])
    assert main(command(corpus, run, steps=10)) == 1
    assert "other data" in capsys.readouterr().err
    assert main(command(corpus, tmp_path)) == 1
    assert "not a training run" in capsys.readouterr().err
    assert (run / "model.safetensors").read_bytes() == before


def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint(corpus, tmp_path, monkeypatch, capsys):
    loss = LMRecipe.loss
    monkeypatch.setattr(LMRecipe, "loss", lambda it, step, rng: loss(it, step, rng) * (torch.nan if step > 12 else 1))
    assert main(command(corpus, tmp_path / "run")) == 1
    assert "the loss is nan by step 20" in capsys.readouterr().err
    assert all(weight.isfinite().all() for weight in heedful.load(tmp_path / "run").parameters())


def test_every_window_starts_with_bos(corpus, tmp_path, monkeypatch):
    seen, features = [], LanguageModel.features
    monkeypatch.setattr(LanguageModel, "features", lambda it, ids, **kw: seen.append(ids) or features(it, ids, **kw))
    assert main(command(corpus, tmp_path / "run", "repeats.early=0.4", "curriculum=[[0.5, 16]]", steps=4)) == 0
    assert [ids.shape for ids in seen[:4]] == [(16, 16), (16, 16), (8, 32), (8, 32)]
    assert all((ids[:, 0] == 1).all() and (ids[:, 1:] != 1).all() for ids in seen)


def test_validation_text_inside_the_data_is_not_trained_on(corpus, tmp_path, capsys):
    (held := tmp_path / "held.txt").write_text("Nobody trains on this line.")
    assert main([*command(tmp_path, tmp_path / "run", steps=1), "--valid", str(held)]) == 0
    assert f"{len(corpus.read_text()):,} characters to train on, 27 to validate on" in capsys.readouterr().out


def test_too_little_text_is_explained(tmp_path, capsys):
    (corpus := tmp_path / "short.txt").write_text("Too short.")
    assert main(command(corpus, tmp_path / "run")) == 1
    assert "fewer than one window of 32" in capsys.readouterr().err


def test_files_folders_and_archives_give_the_same_documents(tmp_path, capsys):
    books = tmp_path / "books"
    (books / "more").mkdir(parents=True)
    (books / "a.TXT").write_bytes(b"\xef\xbb\xbfCaf\xc3\xa9\r\nopen\r\n")
    (books / "b.txt.gz").write_bytes(gzip.compress(b"Second"))
    (books / "more/c.md.bz2").write_bytes(bz2.compress(b"Third"))
    for junk in "._a.txt", "cover.png", "empty.txt":
        (books / junk).write_bytes(b"" if junk == "empty.txt" else b"\0\5\xff")
    archives = [shutil.make_archive(tmp_path / "all", kind, books) for kind in ("zip", "xztar", "tar")]
    archives.append("all.zip.gz")
    (tmp_path / "all.zip.gz").write_bytes(gzip.compress((tmp_path / "all.zip").read_bytes()))
    (books / "more").rename(tmp_path / "elsewhere")
    (books / "more").symlink_to(tmp_path / "elsewhere")
    for paths in [books], [books / "a.TXT", books / "b.txt.gz", books / "more"], *([tmp_path / it] for it in archives):
        assert read_documents(paths) == ["Café\nopen\n", "Second", "Third"]
    assert "1 × '.png'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.txt", b"one\ncaf\xe9", "latin.txt, line 2: not UTF-8"),
        ("wide.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("blank.txt", b" \n", "found no text"),
        ("cut.txt.gz", gzip.compress(b"text" * 99)[:-9], "cut.txt.gz can't be read"),
        ("fake.zip", b"text", "fake.zip can't be read"),
        ("fake.tar.xz", b"text", "fake.tar.xz can't be read"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(heedful.InputError, match=message):
        read_documents([tmp_path / name])


def test_a_bad_member_is_named_with_its_archive(tmp_path):
    (tmp_path / "bad.txt").write_bytes(b"\xe9")
    with tarfile.open(tmp_path / "books.tar", "w") as archive:
        archive.add(tmp_path / "bad.txt", "in/bad.txt")
    with pytest.raises(heedful.InputError, match=r"books\.tar/in/bad\.txt, line 1"):
        read_documents([tmp_path / "books.tar"])


@given(st.lists(st.text("ab", min_size=1, max_size=50), min_size=1), st.floats(0, 0.9))
def test_holding_out_loses_and_repeats_nothing(documents, share):
    train, valid = hold_out(documents, share)
    assert "".join(train + valid) == "".join(documents)
    assert len("".join(valid)) == max(1, int(len("".join(documents)) * share))


def test_planted_strings_appear_twice_in_half_of_the_windows():
    rng, windows = np.random.default_rng(0), np.zeros((4, 1200), np.int64)
    batches.plant_repeats(windows, np.arange(1000, 9000), 9000, 0.2, rng)
    planted = windows[windows.any(1)]
    assert len(planted) == 2
    for window in planted:
        strings, counts = np.unique(window.reshape(-1, 12), axis=0, return_counts=True)
        assert counts[strings.any(1)].tolist() == [2] * 20


def test_eval_loss_scores_every_byte_once(tmp_path, capsys):
    model = tiny_lm()
    model.embedding.weight.zero_()  # every token is then equally likely
    model.save(tmp_path / "model")
    (path := tmp_path / "text.txt").write_text(text := " é ".join(TEXT * 3))
    assert main(["eval", "loss", "--model", str(tmp_path / "model"), "--data", str(path), "--window", "16"]) == 0
    tokens, _, bits = capsys.readouterr().out.splitlines()[1].split()[2:5]
    assert int(tokens) == len(model.tokenizer.encode(text))
    assert float(bits) == pytest.approx(int(tokens) * np.log2(len(model.tokenizer)) / len(text.encode()), abs=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("operator", ["selective", "dilution"])
def test_it_learns_on_the_fused_kernels(corpus, tmp_path, capsys, operator):
    words = command(corpus, tmp_path / "run", "model.head_dim=64", "memory_loss=0.02")
    assert main([*words, "--device", "cuda", "--operator", operator]) == 0
    losses = [float(loss) for loss in re.findall(r"valid loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < 0.6 * losses[0]
