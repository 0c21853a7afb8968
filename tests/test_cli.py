import subprocess
import sys

from heedful.cli import main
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
