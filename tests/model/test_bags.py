import json

import numpy as np
import pytest
import torch
from PIL import Image

import heedful
from heedful.cli import main
from heedful.loading import WEIGHTS
from heedful.model.bags.classifier import BagClassifier, BagConfig
from heedful.model.bags.digits import prepare_bag
from heedful.model.pooling import SCORES
from tests.drawing import draw

BLANK = Image.new("L", (30, 30), "white")


@pytest.fixture(scope="module")
def shipped():
    return heedful.load("bags")


@pytest.mark.parametrize("digits", [[0], [1, 0], [2, 7, 4], [3, 1, 0, 2], [2] * 9 + [3], [0, 1, 2] * 20 + [7]])
def test_the_shipped_model_names_the_largest_digit_and_looks_at_it(shipped, digits):
    result = shipped.classify(draw(digit) for digit in digits)
    assert result.label == max(digits) == np.argmax(result.probabilities)
    assert digits[np.argmax(result.weights)] == max(digits)
    assert (sum(result.weights), sum(result.probabilities)) == pytest.approx((1, 1), abs=1e-5)


def test_the_shipped_model_fits_in_a_megabyte():
    assert sum(path.stat().st_size for path in (WEIGHTS / "bags").iterdir()) <= 1_000_000


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gives_the_same_label(dtype):
    assert heedful.load("bags", dtype=dtype).classify([draw(2), BLANK, draw(4)]).label == 4


@pytest.mark.parametrize("score", ["none", *SCORES])
def test_order_blanks_batch_neighbours_and_saving_change_nothing(score, tmp_path):
    torch.manual_seed(0)
    model = BagClassifier(BagConfig(score=score, channels=4, features=8))
    model.encode(torch.rand(8, 28, 28) * 255)  # moves the running statistics, which must be saved too
    model.save(tmp_path / "model")
    alone = model.eval().classify([draw(3), draw(7)])
    bags = [prepare_bag([draw(0)] * 6), prepare_bag([draw(7), BLANK, draw(3)])]
    _, mixed = heedful.load(tmp_path / "model").classify_prepared(bags)
    assert mixed.probabilities == pytest.approx(alone.probabilities, abs=1e-6)
    assert mixed.weights[::-2] == pytest.approx(alone.weights, abs=1e-6)
    assert mixed.weights[1] == 0


def test_the_command_prints_the_label_and_each_files_weight(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = {"two.png": draw(2), "my seven.jpg": draw(7), "empty.png": BLANK}
    for name, image in files.items():
        image.save(name)
    assert main(["classify", *files, "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert main(["classify", *files]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"largest digit: 7 (probability {answer['probabilities'][7]:.3f})",
        f"{answer['weights'][0]:.3f}  two.png",
        f"{answer['weights'][1]:.3f}  my seven.jpg",
        "0.000  empty.png  (blank)",
    ]
    (tmp_path / "notes.png").write_text("not a picture")
    assert main(["classify", "two.png", "notes.png"]) == 1
    assert "notes.png: not an image" in capsys.readouterr().err
