import subprocess
import sys

import pytest
import torch

from heedful.cli import main
from heedful.model.lm import LanguageModel
from tests.tiny import TEXT, tiny_lm


def test_help_does_not_load_torch():
    program = "import sys, heedful.cli; heedful.cli.build_parser().format_help(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_kernel_benchmark_prints_every_case(tmp_path, capsys):
    (text := tmp_path / "book.txt").write_text("The owls hunt at dusk, and the lantern glows. " * 40)
    sizes = ["--batch", "1", "--heads", "2", "--length", "64"]
    assert main(["bench", "kernels", "--device", "cpu", "--text", str(text), *sizes]) == 0
    rows = {line[:36].strip(): line[36:].split()[:4] for line in capsys.readouterr().out.splitlines()[2:]}
    cases = "all alive and voted on", "skipping off", "all keys alive", "10% alive", "trained"
    assert [*rows] == ["softmax", *(f"selective, {case}" for case in cases), "dilution"]
    assert all(float(figure) > 0 for row in rows.values() for figure in row)


def test_the_engine_benchmark_prints_a_rate_for_each_batch(tmp_path, capsys):
    tiny_lm().save(tmp_path / "model")
    (text := tmp_path / "book.txt").write_text(" ".join(TEXT * 9))
    options = ["--model", str(tmp_path / "model"), "--lengths", "100", "--seconds", "0.3", "--device", "cpu"]
    assert main(["bench", "engine", "--text", str(text), *options]) == 0
    rows = [line.split()[-4:] for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[:2] for row in rows] == [["100", "1"], ["100", "8"], ["100", "1"]]
    assert all(int(rate) > 0 for row in rows for rate in row[2:])


@pytest.mark.parametrize("words", [["generate", "go"], ["map", "go"], ["eval", "needle", "--lengths", "128"]])
def test_running_out_of_memory_prints_no_traceback(words, monkeypatch, capsys, caplog):
    def embed(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(LanguageModel, "embed", embed)
    assert main([*words, "--device", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("heedful: out of memory") and not any(record.exc_info for record in caplog.records)


def test_a_file_that_is_no_tokenizer_is_named(tmp_path, capsys):
    for content in "some notes", "{", "":
        (notes := tmp_path / "notes.txt").write_text(content)
        assert main(["generate", "go", "--tokenizer", str(notes)]) == 1
        assert f"{notes} is neither" in capsys.readouterr().err


@pytest.mark.parametrize("field", ["matrix_lr=1e300", "weight_decay=1e300", f"model.width={10**23}"])
def test_a_setting_too_large_to_compute_with_is_refused_by_name(field, tmp_path, capsys):
    assert main(["train", "lm", "--data", str(tmp_path), "--out", str(tmp_path / "run"), "--set", field]) == 1
    assert f"{field.partition('=')[0]}: Input should be less" in capsys.readouterr().err
