"""`heedful.attention_map`, its pictures, `heedful map` and `heedful bench map`."""

import io
import json

import numpy as np
import pytest
import torch
from matplotlib.colors import LogNorm
from PIL import Image

import heedful
from heedful.cli import main
from heedful.kernels.maps.grid import Grid
from heedful.model.paged.pool import page_bytes
from heedful.serve.maps import picture
from heedful.serve.maps.labels import label
from heedful.serve.maps.store import BUDGETS
from tests.definition import pooled
from tests.tiny import TEXT, tiny_lm

LONG = " ".join(TEXT * 6)


@pytest.fixture(scope="module")
def model():
    return tiny_lm("selective", "dilution")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save(folder := tmp_path_factory.mktemp("maps") / "tiny")
    return str(folder)


def test_a_zoom_keeps_the_other_options(model):
    whole = heedful.attention_map(model, LONG, layers=[1], max_size=1000)
    assert whole["weights"] is whole.weights and whole.weights.shape == (1, 4, whole.query_length, whole.key_length)
    zoomed = whole.zoom(queries=(100, 120), heads=[2])
    np.testing.assert_allclose(zoomed.weights, whole.weights[:, 2:3, 100:120], atol=1e-6)
    assert zoomed.zoom(heads=None).heads == [0, 1, 2, 3]


def test_nothing_is_kept_from_one_call_to_the_next():
    model = tiny_lm()
    before = heedful.attention_map(model, TEXT[0]).weights
    model.blocks[0].attention.gain *= 2
    assert np.abs(heedful.attention_map(model, TEXT[0]).weights - before).max() > 0.01


def test_without_room_in_the_store_each_layer_still_runs_once(monkeypatch):
    model, runs = tiny_lm(layers=4), []
    expected = heedful.attention_map(model, TEXT[0], view="history")
    for block in model.blocks:
        block.register_forward_hook(lambda it, *_: runs.append(it.attention.layer))
    monkeypatch.setitem(BUDGETS, "cpu", 0)
    assert np.array_equal(heedful.attention_map(model, TEXT[0], view="history").history, expected.history)
    assert runs == [0, 1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("view", ["weights", "plain", "history"])
def test_a_gpu_draws_the_same_long_map(view):
    model, text = tiny_lm("selective", "dilution", kv_heads=2), " ".join(TEXT * 110)
    expected = heedful.attention_map(model, text, view=view, max_size=77).values
    found = heedful.attention_map(model.place(torch.device("cuda"), torch.float32), text, view=view, max_size=77)
    np.testing.assert_allclose(found.values, expected, atol=1e-4, rtol=1e-4)


def test_bad_arguments_are_named(model):
    for arguments, options, words in [
        (["selective", "a"], {}, "needs a model"),
        ([model, ["a", "b"]], {}, "one string"),
        ([model], {}, "exactly one"),
        ([model, ""], {}, "empty"),
        ([model, "a"], {"layer": 0}, "layer"),
    ]:
        with pytest.raises(heedful.InputError, match=words):
            heedful.attention_map(*arguments, **options)


def test_labels_are_visible_and_need_no_missing_glyph():
    tokens = [" the", "  ", "\n", "鬱", "\u202e", "$x$", "é" * 40]
    assert list(map(label, tokens)) == ["the", "␣␣", "↵", "U+9B31", "U+202E", "$x$", "é" * 15 + "…"]


def test_a_label_that_looks_like_a_formula_stays_text(model):
    def width(token):
        found = heedful.attention_map(model, "a", layers=[0], heads=[0])
        found.query_tokens[1] = found.key_tokens[1] = token
        return Image.open(io.BytesIO(found.to_bytes("png"))).width

    assert width("$\\nosuch{$") > width("$x$x$x$") > width("xxx") + 20


def test_only_long_maps_get_a_log_scale(model):
    maps = (heedful.attention_map(model, text) for text in (TEXT[0], LONG))
    short, long = (picture._colours(found, found.values).norm for found in maps)
    assert isinstance(long, LogNorm) and not isinstance(short, LogNorm)


@pytest.mark.parametrize("window", [{}, {"queries": (33, 150), "keys": (20, 131)}])
def test_a_picture_of_pooled_history_leaves_out_the_future(model, window):
    """So a history that is the same for every pair that is seen has one colour, up to the diagonal."""
    found = heedful.attention_map(model, LONG, view="history", layers=[1], heads=[0], max_size=9, **window)
    grid = Grid(range(*found.queries), range(*found.keys), found.pooling)
    found.history[:] = pooled(torch.full((found.key_length,) * 2, -8.0).tril(), grid, "history").numpy()
    pixels = np.asarray(Image.open(io.BytesIO(found.to_bytes("png"))))
    panel = pixels[:, : -round(picture.BAR * picture.DPI)].reshape(-1, 3)
    assert panel[panel[:, 0] != panel[:, 2], 0].max() < 10  # all but the greys are the darkest blue
    assert np.any((found.history > -7) & (found.history < -1))  # the numbers are still plain means


def test_the_length_limit_is_not_what_a_cache_would_hold(model, monkeypatch):
    monkeypatch.setattr("heedful.serve.engine.budget._memory", lambda _: 2 * 5 * page_bytes(model))
    found = heedful.attention_map(model, LONG * 6, layers=[0], queries=(0, 1))
    assert found.key_length > heedful.Engine(model).max_context
    with pytest.raises(heedful.InputError, match="of cache"):
        found.zoom(max_new_tokens=1)
    with pytest.raises(heedful.InputError, match=r"limit of 4194304 tokens; shorten the text$"):
        found.zoom(max_new_tokens=2**22)


def test_a_text_of_four_tokens_a_character_can_be_continued(model):
    found = heedful.attention_map(model, "🎁" * 9, max_new_tokens=3)
    assert (found.prompt_length, found.key_length) == (37, 40)


def test_the_command_writes_each_format(model, folder, tmp_path, capsysbinary):
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbfSnow is\r\nvery cold.\r\n")
    command = ["map", "--model", folder, "--device=cpu", "-f", str(tmp_path / "text.txt"), "--layers", "2", "0"]
    expected = heedful.attention_map(model, "Snow is\nvery cold.", layers=[2, 0])
    assert main(command) == 0
    assert json.loads(capsysbinary.readouterr().out) == json.loads(expected.to_bytes())
    assert main([*command, "-o", str(tmp_path / "map.npy")]) == main([*command, "-o", str(tmp_path / "map.PNG")]) == 0
    assert np.array_equal(np.load(tmp_path / "map.npy"), expected.weights)
    expected.save(tmp_path / "saved.png")
    assert (tmp_path / "map.PNG").read_bytes() == (tmp_path / "saved.png").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a", "-o", "map.pdf"], "must end in .png"),
        (["a", "-o", "absent/map.png"], "no folder absent"),
        (["a", "--heads", "9"], "no head 9"),
        (["-f", "absent.txt"], "absent.txt"),
        ([__file__], "is a file"),
    ],
)
def test_the_command_names_its_faults(folder, capsys, arguments, words):
    assert main(["map", "--model", folder, *arguments]) == 1
    assert words in capsys.readouterr().err


def test_the_benchmark_times_every_layer(folder, tmp_path, capsys):
    (tmp_path / "book.txt").write_text(LONG * 3)
    assert (
        main(["bench", "map", f"--text={tmp_path / 'book.txt'}", f"--model={folder}", "--length=64", "--device=cpu"])
        == 0
    )
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-4:-1]]
    assert [row[0] for row in rows] == ["0", "1", "2"] and all(float(row[3]) > 0 for row in rows)
