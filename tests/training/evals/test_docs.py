"""Runs the manual's own commands."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from heedful.cli import build_parser, main
from tests.training.evals.conftest import prose

ROOT = Path(__file__).parents[3]


def blocks(page, heading, language):
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


def commands(heading):
    return [shlex.split(line)[1:] for line in blocks("research.md", heading, "sh")[0].splitlines()]


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twin")
    for name, seeds in (("texts", (0, 1)), ("held-out", (2, 3))):
        (folder / name).mkdir()
        for seed in seeds:
            (folder / name / f"{seed}.txt").write_text(prose(150, seed))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for words in commands("On a CPU"):
            assert main(words) == 0
    return folder


def test_the_cpu_twin_only_adds_sizes_to_the_gpu_commands():
    for large, small in zip(commands("On a GPU"), commands("On a CPU"), strict=True):
        assert small[: len(large)] == large
    assert build_parser().parse_args(commands("The study")[0]).out == Path("study")


def test_the_cpu_twin_compares_two_trained_models(twin):
    assert {path.name for path in (twin / "plots").glob("*.png")} == {"loss.png", "books.png", "needle.png"}
    selective, dilution = json.loads((twin / "plots/loss.json").read_text()).values()
    assert max(selective["loss"], dilution["loss"]) < 4.5  # untrained, about 6
    assert selective["alive"] < dilution["alive"] == 1


def test_the_new_operator_trains_and_is_evaluated(twin, tmp_path):
    shutil.copytree(ROOT / "heedful", tmp_path / "heedful", ignore=shutil.ignore_patterns("weights"))
    for diff in blocks("research.md", "A new operator", "diff"):
        header, *lines = diff.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        path = tmp_path / "heedful" / header.split()[1]
        assert path.read_text().count(before) == 1
        path.write_text(path.read_text().replace(before, after))
    program = f"from heedful.cli import main; assert not any(map(main, {commands('A new operator')}))"
    subprocess.run([sys.executable, "-c", program], cwd=twin, env=os.environ | {"PYTHONPATH": tmp_path}, check=True)
    first, *_, last = json.loads((twin / "plots/books.json").read_text())["runs/sharp"]["stretches"]
    assert first["whole"] < 4.5
    assert last["harm"] != 0


def test_the_python_example(capsys):
    exec(blocks("evaluation.md", "From Python", "python")[0])
    assert float(capsys.readouterr().out.split()[0]) > 0.9
