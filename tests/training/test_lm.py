import re
import resource
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch
from filelock import FileLock
from PIL import Image

import heedful
from heedful.cli import main
from heedful.model import steps
from heedful.model.lm import LanguageModel
from heedful.training import metrics
from heedful.training.lm import objective, scoring
from heedful.training.lm.head_loss import IGNORED
from heedful.training.lm.presets import choose
from heedful.training.lm.recipe import LMRecipe
from heedful.training.lm.tokens import prepare
from heedful.training.loop import LOCK
from tests.live import wait_until
from tests.tiny import TEXT, tiny_tokenizer
from tests.training.interrupts import interrupted_at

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


def saved(run):
    return [(run / name).read_bytes() for name in ("model.safetensors", "training.safetensors")]


def column(run, name):
    return [row[name] for row in metrics.read(run) if name in row]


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


def test_a_killed_run_resumes_exactly(corpus, tmp_path, capsys):
    extras = "repeats.early=0.4", "repeats.late=0.4", "memory_loss=0.1", "curriculum=[[0.5, 16]]"
    words, whole = (command(corpus, tmp_path / out, *extras, steps=80) for out in ("killed", "whole"))
    with subprocess.Popen([sys.executable, "-m", "heedful", *words], stdout=subprocess.DEVNULL) as killed:
        wait_until((tmp_path / "killed/training.safetensors").exists, seconds=120)
        killed.kill()
    assert main(words) == main(whole) == 0
    assert 0 < int(re.search(r"resuming at step (\d+)", capsys.readouterr().out)[1]) < 80
    assert saved(tmp_path / "killed") == saved(tmp_path / "whole")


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


@pytest.mark.parametrize("bos", ["true", "false"])
def test_a_batch_asks_for_the_next_token_except_in_a_loop(corpus, bos):
    tokens = prepare([corpus], None, tiny_tokenizer())
    sizes = [*SMALL, f"model.vocab_size={len(tokens.tokenizer)}", f"model.bos={bos}"]
    preset = choose("tiny", None, [*sizes, "repeats.late=0.4", "repeats.switch=0", "repeats.loops=1"])
    batch = LMRecipe(preset, LanguageModel(preset.model, tokens.tokenizer), tokens).batch(0, np.random.default_rng(0))
    following, targets = batch[:, 0, 1:], batch[:, 1, :-1]
    assert batch.shape == (8, 2, 32)
    assert ((targets == following) | (targets == IGNORED)).all()
    assert sorted((batch[:, 1] != IGNORED).sum(1)) == pytest.approx([24] * 4 + [32] * 4, abs=1)


def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint(corpus, tmp_path, monkeypatch, capsys):
    with interrupted_at(LMRecipe, 12):
        main(command(corpus, run := tmp_path / "run"))
    before, losses = saved(run), objective.losses
    monkeypatch.setattr(objective, "losses", lambda *args, **options: losses(*args, **options) * torch.nan)
    assert main(command(corpus, run)) == 1
    assert "the loss is nan by step 20" in capsys.readouterr().err
    assert saved(run) == before


@pytest.mark.parametrize("full_at", ["metrics.jsonl", "model.safetensors", "training.safetensors"])
def test_a_full_disk_leaves_a_run_that_resumes_exactly(corpus, tmp_path, capsys, full_at):
    with interrupted_at(LMRecipe, 12):
        main(command(corpus, run := tmp_path / "run", steps=20))
    size, limits = (run / full_at).stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size + 20 if full_at == "metrics.jsonl" else size - 20, limits[1]))
    try:
        code = main(command(corpus, run, steps=20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1
    assert "The last checkpoint is whole" in capsys.readouterr().err
    heedful.load(run)
    assert main(command(corpus, run, steps=20)) == main(command(corpus, tmp_path / "whole", steps=20)) == 0
    assert saved(run) == saved(tmp_path / "whole")
    assert column(run, "loss") == column(tmp_path / "whole", "loss")


def test_the_metrics_follow_the_curriculum(corpus, tmp_path):
    assert (
        main(command(corpus, run := tmp_path / "run", "curriculum=[[0.5, 24]]", "schedule.report_every=5", steps=20))
        == 0
    )
    assert column(run, "step") == [5, 10, 15, 20]
    assert column(run, "window") == [24, 24, 32, 32]
    assert column(run, "tokens") == [1200, 2400, 2400 + 1280, 2400 + 2560]
    assert len(column(run, "bits/byte")) == 2
    assert 0 < column(run, "seconds")[0] < column(run, "seconds")[-1]
    assert Image.open(run / "loss.png").format == "PNG"


@pytest.mark.parametrize("bos", [True, False])
def test_every_window_starts_with_bos_or_none_does(corpus, tmp_path, monkeypatch, bos):
    seen, embed = [], LanguageModel.embed
    monkeypatch.setattr(LanguageModel, "embed", lambda it, ids, step: seen.append(ids) or embed(it, ids, step))
    words = command(corpus, tmp_path / "run", "repeats.early=0.4", "curriculum=[[0.5, 16]]", steps=4)
    assert main(words if bos else [*words, "--no-bos"]) == 0
    assert [ids.shape for ids in seen[:4]] == [(16, 16), (16, 16), (8, 32), (8, 32)]
    assert all(((ids[:, 0] == 1) == bos).all() and (ids[:, 1:] != 1).all() for ids in seen)
    assert heedful.load(tmp_path / "run").encode("") == [1] * bos


def test_accumulation_and_two_processes_change_nothing(corpus, tmp_path):
    """Seven windows divide evenly neither among the processes nor into micro-batches."""
    fields = "batch_tokens=224", "memory_loss=0.1", "repeats.late=0.4", "schedule.report_every=1"
    assert main(command(corpus, tmp_path / "one", *fields, steps=20)) == 0
    with interrupted_at(LMRecipe, 12):
        main(command(corpus, tmp_path / "two", *fields, "micro_tokens=96", steps=20))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        torchrun.append(f"--master-port={free.getsockname()[1]}")
    words = command(corpus, tmp_path / "two", *fields, "micro_tokens=96", steps=20)
    output = subprocess.run([*torchrun, "-m", "heedful", *words], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.count("resuming at step 10") == 1
    for name in "loss", "memory loss", "gradient norm", "valid loss":
        assert column(tmp_path / "two", name) == pytest.approx(column(tmp_path / "one", name), rel=2e-4)


def test_the_memory_loss_makes_keys_die(corpus, tmp_path):
    for weight in "1e-9", "3":
        assert main(command(corpus, tmp_path / weight, f"memory_loss={weight}", steps=20)) == 0
    assert column(tmp_path / "3", "memory loss")[-1] < 0.8 * column(tmp_path / "1e-9", "memory loss")[-1]


@pytest.mark.parametrize("skip", [True, False])
def test_skipping_can_be_turned_off(corpus, tmp_path, skip):
    with mock.patch.object(steps, "selective", wraps=steps.selective) as selective:
        assert main(command(corpus, tmp_path / "run", f"skip={str(skip).lower()}", steps=1)) == 0
    assert selective.call_args_list[0].kwargs["skip"] is skip


def test_a_run_that_0_1_0_saved_resumes_to_its_result(tmp_path, capsys):
    """The folder holds that version's run after 6 of 12 steps, and its corpus. Left alone, it ended at 5.2025."""
    old = shutil.copytree(Path(__file__).parent / "run-0.1.0", tmp_path / "old")
    shape = "layers=1", "vocab_size=300", "width=8", "hidden=8", "head_dim=4", "context=64"
    fields = *(f"model.{field}" for field in shape), "repeats.late=0.4", "memory_loss=0.1"
    words = command(old / "books.tar.gz", old / "run", *fields, steps=12)
    assert main([*words, "--no-bos"]) == 1
    assert "holds a run with model.bos=True" in capsys.readouterr().err
    assert main(words) == 0
    assert "resuming at step 6" in capsys.readouterr().out
    assert column(old / "run", "valid loss")[-1] == pytest.approx(5.2025, abs=5e-4)


def test_a_tokenizer_is_taken_by_file_or_by_name_and_kept_on_resuming(corpus, tmp_path, capsys):
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(TEXT, 300, special_tokens=["<|endoftext|>"], show_progress=False)
    pieces.save(str(file := tmp_path / "pieces.json"))
    words = command(corpus, tmp_path / "run", "repeats.late=0.4", steps=2)
    assert main([*words, "--tokenizer", str(file)]) == main(words) == 0
    assert heedful.load(tmp_path / "run").tokenizer.encode(TEXT[0]) == pieces.encode(TEXT[0]).ids
    assert main([*words, "--tokenizer", "selective"]) == 1
    assert "another tokenizer" in capsys.readouterr().err


@pytest.mark.hub
def test_gpt2s_tokenizer_is_taken_by_hub_id(corpus, tmp_path):
    assert main([*command(corpus, tmp_path / "run", steps=1), "--tokenizer", "openai-community/gpt2"]) == 0
    assert heedful.load(tmp_path / "run").encode("Hello world") == [50256, 15496, 995]


def test_the_209m_preset_has_the_published_size():
    with torch.device("meta"):
        model = LanguageModel(choose("209m").model, tiny_tokenizer())
    assert sum(weight.numel() for weight in model.parameters()) == 208_540_416


def test_two_commands_never_train_in_one_folder(corpus, tmp_path, capsys):
    (run := tmp_path / "run").mkdir()
    with FileLock(run / LOCK):
        assert main(command(corpus, run)) == 1
    assert "another process is training" in capsys.readouterr().err


def test_validation_text_inside_the_data_is_not_trained_on(corpus, tmp_path, capsys):
    (held := tmp_path / "held.txt").write_text("Nobody trains on this line.")
    assert main([*command(tmp_path, tmp_path / "run", steps=1), "--valid", str(held)]) == 0
    assert f"{len(corpus.read_text()):,} characters to train on, 27 to validate on" in capsys.readouterr().out


@pytest.mark.parametrize("field", ["model.context", "batch_tokens"])
def test_a_size_that_no_memory_holds_is_explained(corpus, tmp_path, capsys, field):
    assert main(command(corpus, tmp_path / "run", "model.positions=learned", f"{field}={10**15}")) == 1
    assert "cpu is out of memory" in capsys.readouterr().err


def test_too_little_text_is_explained(tmp_path, capsys):
    (corpus := tmp_path / "short.txt").write_text("Too short.")
    assert main(command(corpus, tmp_path / "run")) == 1
    assert "fewer than one window of 32" in capsys.readouterr().err


def test_a_run_starts_from_a_trained_model(corpus, tmp_path, capsys):
    assert main(command(corpus, tmp_path / "first")) == 0
    fields = "stretch=[0.5, 64]", "matrix_lr=1e-9", "other_lr=1e-9", "schedule.report_every=2"
    second = [*command(corpus, tmp_path / "second", *fields, steps=4), "--start", str(tmp_path / "first")]
    assert main(second) == 0
    assert column(tmp_path / "second", "window") == [32, 64]
    assert column(tmp_path / "second", "tokens") == [512, 1024]
    assert column(tmp_path / "second", "valid loss") == pytest.approx(column(tmp_path / "first", "valid loss")[-1:])
    assert main(second) == 0
    assert "resuming at step 4" in capsys.readouterr().out

    assert main([*second[:-1], str(tmp_path / "second")]) == 1
    assert "other weights to start from" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--start", "bags"], "bags is a bag classifier"),
        (["--start", "selective", "--tokenizer", "dilution"], "leave out --tokenizer"),
        (["--start", "selective"], "can't change the shape"),
        (["--set", "stretch=[0.5, 64]", "--set", "model.positions=learned"], "reads at most 32"),
        (["--set", "stretch=[0.5, 1000000]"], "lower stretch"),
        (["--set", "stretch=[0.5, 8]"], "stretch must reach model.context"),
        (["--start", ""], "is not a checkpoint"),
    ],
)
def test_a_start_or_a_stretch_that_cannot_work_is_explained(corpus, tmp_path, capsys, words, cause):
    assert main([*command(corpus, tmp_path / "run"), *words]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
def test_compiled_graphs_train_as_plain_calls_do(corpus, tmp_path):
    fields = "model.head_dim=64", "model.context=256", "batch_tokens=2048", "micro_tokens=1024", "memory_loss=0.02"
    for compiled in "true", "false":
        assert main([*command(corpus, tmp_path / compiled, *fields, f"compile={compiled}"), "--device", "cuda"]) == 0
    losses = column(tmp_path / "true", "loss")
    assert losses[-1] < 0.6 * losses[0]
    assert losses == pytest.approx(column(tmp_path / "false", "loss"), rel=0.05)
