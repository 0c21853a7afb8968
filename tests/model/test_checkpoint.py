import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import heedful
from heedful.model import checkpoint
from tests.tiny import tiny_lm

IDS = torch.arange(1, 50)[None]


def test_a_saved_model_gives_the_same_logits(tmp_path):
    model = tiny_lm("softmax", "dilution", "selective", kv_heads=2, positions="rope")
    model.save(tmp_path / "model")
    assert {file.name for file in tmp_path.glob("model/*")} == {"config.json", "model.safetensors", "tokenizer.model"}
    assert json.loads((tmp_path / "model/config.json").read_text())["format"] == "heedful/1"
    assert torch.equal(heedful.load(tmp_path / "model")(IDS), model(IDS))


def test_eight_bits_take_a_quarter_of_the_room_and_change_little(tmp_path):
    model = tiny_lm(width=128, hidden=128)
    model.save(tmp_path / "full")
    model.save(tmp_path / "small", int8=True)
    full, small = ((tmp_path / name / checkpoint.WEIGHTS).stat().st_size for name in ("full", "small"))
    assert small < 0.28 * full
    for restored, weight in zip(heedful.load(tmp_path / "small").parameters(), model.parameters(), strict=True):
        assert (restored - weight).abs().max() <= weight.abs().max() / 253


@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_write_leaves_the_old_state(tmp_path, monkeypatch, exists):
    folder, old = tmp_path / "model", tiny_lm(seed=1)
    if exists:
        old.save(folder)
    before = sorted(tmp_path.rglob("*"))

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tiny_lm(seed=2).save(folder)
    assert sorted(tmp_path.rglob("*")) == before
    if exists:
        assert torch.equal(heedful.load(folder)(IDS), old(IDS))


def test_saving_never_overwrites_something_else(tmp_path):
    tiny_lm().save(tmp_path / "model")
    (tmp_path / "notes.txt").write_text("mine")
    for folder in tmp_path, tmp_path / "model":
        with pytest.raises(heedful.InputError, match="choose a new folder"):
            tiny_lm("dilution").save(folder)
    assert heedful.load(tmp_path / "model").config.operators == ("selective",)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda old: old[: len(old) // 2], "truncated"),
        ("tokenizer.model", lambda old: old[:101], "tokenizer"),
        ("tokenizer.model", lambda old: b"", "tokenizer.model is missing or empty"),
        ("config.json", lambda old: old[:-9], "not valid JSON"),
        ("config.json", lambda old: old.replace(b"heedful/1", b"heedful/9"), "heedful/9"),
        ("config.json", lambda old: old.replace(b'"hidden": 48', b'"hidden": 64'), "does not match config.json"),
        ("config.json", lambda old: old.replace(b'"hidden"', b'"hiden"'), "hiden"),
        ("config.json", lambda old: old.replace(b'"language model"', b'["oracle"]'), "oracle"),
    ],
)
def test_damage_is_named(tmp_path, file, damage, message):
    tiny_lm().save(tmp_path)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(heedful.InputError, match=message):
        heedful.load(tmp_path)


def test_a_config_saved_by_a_windows_editor_opens(tmp_path):
    model, config = tiny_lm(), tmp_path / "config.json"
    model.save(tmp_path)
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(heedful.load(tmp_path)(IDS), model(IDS))


def test_a_first_write_that_was_killed_can_be_done_again(tmp_path):
    tiny_lm(seed=1).save(tmp_path / ".draft-0")
    (tmp_path / ".draft-0/model.safetensors").rename(tmp_path / "model.safetensors")
    tiny_lm(seed=2).save(tmp_path)
    assert torch.equal(heedful.load(tmp_path)(IDS), tiny_lm(seed=2)(IDS))


def test_a_checkpoint_of_version_0_1_0_gives_that_versions_logits_and_can_be_saved_over(tmp_path):
    """That version saved these random weights in 8 bits, and computed the logits below."""
    folder = shutil.copytree(Path(__file__).parent / "checkpoint-0.1.0", tmp_path / "old")
    heedful.load(folder).save(folder)
    model = heedful.load(folder)
    best = model(torch.tensor([model.encode("It was a dark <s> night, and the")]))[0, -1].topk(3)
    assert best.indices.tolist() == [172, 212, 210]
    assert best.values.tolist() == pytest.approx([4.4167, 3.6929, 3.4752], abs=2e-4)
