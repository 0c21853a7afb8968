import gzip
import re

import numpy as np
import pytest
import torch

import heedful
from heedful import InputError
from heedful.cli import main
from heedful.training import metrics
from heedful.training.bags.evaluate import draw_bags, encode_as_served, measure
from heedful.training.bags.mnist import load_mnist
from heedful.training.bags.photos import photograph
from heedful.training.bags.recipe import BagRecipe, distort, lookalikes
from tests.drawing import idx, write_mnist
from tests.training.interrupts import interrupted_at

TINY = ["model.channels=4", "model.features=16", "images=16", "bags=32", "schedule.warmup=5", "learning_rate=0.01"]


@pytest.fixture
def data(tmp_path):
    write_mnist(tmp_path / "mnist")
    return tmp_path / "mnist"


def train(data, out, *options, steps=6):
    settings = [f"--set={setting}" for setting in (*TINY, f"schedule.steps={steps}")]
    return main(["train", "bags", "--data", str(data), "--out", str(out), "--device", "cpu", *settings, *options])


def test_a_model_learns_from_bags_of_three_and_is_evaluated(data, tmp_path, capsys):
    """On these drawn digits about one run in ten sticks in a local optimum, and rounding decides which."""
    larger = ["--set=model.channels=8", "--set=model.features=32", "--set=images=32"]

    def accuracy(seed):
        run, options = tmp_path / f"run{seed}", ["--size", "3", "--score", "independent", f"--set=schedule.seed={seed}"]
        assert train(data, run, *options, *larger, steps=250) == 0
        assert heedful.load(run).config.score == "independent"
        capsys.readouterr()
        assert main(["eval", "bags", "--data", str(data), "--model", str(run), "--bags", "300"]) == 0
        rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
        assert [row[:2] for row in rows] == [["clean", "3"], ["clean", "1-10"], ["photos", "3"], ["photos", "1-10"]]
        return float(rows[0][2].rstrip("%"))

    assert any(accuracy(seed) > 95 for seed in range(3))


@pytest.mark.gpu
def test_a_model_learns_on_a_gpu(data, tmp_path):
    larger = ["--set=model.channels=8", "--set=model.features=32", "--set=images=32"]
    assert train(data, tmp_path / "run", "--device", "cuda", *larger, steps=250) == 0
    rows = metrics.read(tmp_path / "run")
    assert rows[-1]["loss"] < 0.6 * rows[0]["loss"]


def test_an_interrupted_run_resumes_to_the_same_weights(data, tmp_path):
    options = "--size", "1-4", "--set", "schedule.save_every=2"
    with interrupted_at(BagRecipe, 3):
        assert train(data, tmp_path / "resumed", *options) == 130
    assert train(data, tmp_path / "resumed", *options) == train(data, tmp_path / "whole", *options) == 0
    resumed, whole = (heedful.load(tmp_path / name).state_dict() for name in ("resumed", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize("score", ["none", "dot", "general", "additive"])
def test_every_score_trains_on_bags_as_small_as_one(data, tmp_path, score):
    assert train(data, tmp_path / "run", "--score", score, "--size", "1", steps=2) == 0
    assert heedful.load(tmp_path / "run").config.score == score


@pytest.mark.parametrize("size", ["0", "5-2", "3-", "three", "1-999"])
def test_a_bad_size_is_refused(data, tmp_path, capsys, size):
    with pytest.raises(SystemExit):
        train(data, tmp_path / "run", "--size", size)
    assert "a range such as 1-10" in capsys.readouterr().err


def test_figures_count_labels_and_weights_separately():
    class Scripted:
        """Its feature is the digit. It names the largest, but looks at the first."""

        device = "cpu"

        def __call__(self, features, mask):
            largest = (features[..., 0] * mask).amax(1).long()
            return torch.eye(10)[largest], torch.eye(mask.shape[1])[0].expand_as(mask)

    labels = np.array([0, 1], np.uint8)
    figures = measure(Scripted(), torch.tensor([[0.0], [1.0]]), labels, (1, 2), count=4500)
    assert figures == (1, pytest.approx(7 / 8, abs=0.02))  # only (0, 1) fails: a quarter of the pairs


def test_bags_have_every_size_and_lookalikes_stay_close():
    rng = np.random.default_rng(0)
    assert set(draw_bags(rng, 200, (2, 5), 50).mask.sum(1).tolist()) == {2, 3, 4, 5}
    labels = rng.integers(10, size=50).astype(np.uint8)
    assert set(np.ptp(labels[lookalikes(labels, 200, 9, rng).numpy()], axis=1)) == {0, 1, 2}


def test_distortion_can_be_turned_off():
    images = torch.randint(256, (3, 28, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(distort(images, 0), images.float(), atol=0.01, rtol=0)
    assert (distort(images, 1) - images).abs().mean() > 10


def test_unpacked_files_are_found_in_torchvisions_layout(data, tmp_path):
    raw = tmp_path / "MNIST/raw"
    raw.mkdir(parents=True)
    for path in data.iterdir():
        (raw / path.stem.replace("-idx3", ".idx3")).write_bytes(gzip.decompress(path.read_bytes()))
    np.testing.assert_equal(load_mnist(tmp_path, "train"), load_mnist(data, "train"))
    with pytest.raises(InputError, match="train-images-idx3-ubyte"):
        load_mnist(tmp_path / "elsewhere", "train")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("images-idx3-ubyte.gz", gzip.compress(bytes(999))[:-9], "not a whole gzip file"),
        ("images-idx3-ubyte", b"<html>", "not an IDX file of images"),
        ("images-idx3-ubyte", idx(np.zeros((48, 28, 28), np.uint8))[:4000], "cut off at image 5 of 48"),
        ("images-idx3-ubyte", idx(np.zeros((48, 20, 30), np.uint8)), "30 × 20 pixels"),
        ("images-idx3-ubyte", idx(np.zeros((0, 28, 28), np.uint8)), "holds no images"),
        ("labels-idx1-ubyte", idx(np.zeros(47, np.uint8)), "47 labels"),
        ("labels-idx1-ubyte", idx(np.eye(48, dtype=np.uint8)[6] * 12), "image 6 has the label 12"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file_is_named(data, name, content, message):
    (data / f"train-{name}").write_bytes(content)
    with pytest.raises(InputError, match=f"train-{re.escape(name)}.*{message}"):
        load_mnist(data, "train")


@pytest.mark.shared
def test_the_shipped_model_reads_real_digits_clean_and_photographed(shared_data):
    model, rng = heedful.load("bags"), np.random.default_rng(0)
    images, labels = (array[:600] for array in load_mnist(shared_data / "mnist", "t10k"))
    for sources, least in ((images, 0.98), ([photograph(image, rng) for image in images], 0.97)):
        assert min(measure(model, encode_as_served(model, sources, 600), labels, (1, 10), 2000)) > least
