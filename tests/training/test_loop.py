"""The loop on a recipe of its own: a frozen model with a few weights beside it, and a controller."""

import pytest
import torch
from torch import nn

from heedful import InputError
from heedful.bench.train import CASES
from heedful.cli import main
from heedful.model import checkpoint
from heedful.model.base import Model
from heedful.training.loop import train
from heedful.training.recipe import Preset, Recipe, Schedule
from heedful.training.state import STATE
from tests.tiny import TEXT
from tests.training.interrupts import interrupted_at


class Steered(Recipe):
    preset, data_digest = Preset(schedule=Schedule(steps=9, warmup=0, save_every=3)), ""

    def __init__(self):
        self.model, self.pressure = Model(), torch.zeros(())
        self.model.base = nn.Parameter(torch.ones(4), requires_grad=False)
        self.model.adapter = nn.Parameter(torch.zeros(4))

    def optimizers(self):
        return [torch.optim.AdamW([self.model.adapter], 0.1)]

    def backward(self, step, rng):
        loss = (self.model.base + self.model.adapter - self.pressure - torch.rand(4)).square().sum()
        loss.backward()
        self.pressure += loss.detach() / 10
        return {"loss": loss}

    def validate(self):
        return {"pressure": self.pressure.item(), "adapter": self.model.adapter.sum().item()}

    def state(self):
        return {"adapter": self.model.adapter, "pressure": self.pressure}

    def save(self, out):
        checkpoint.replace_file(out / "adapter", checkpoint.pack_tensors({"adapter": self.model.adapter}))


def test_a_recipes_own_state_resumes_and_frozen_weights_are_not_saved(tmp_path):
    with interrupted_at(Steered, 7), pytest.raises(KeyboardInterrupt):
        train(Steered(), tmp_path / "resumed")
    with interrupted_at(Steered, 5):  # which only a run that started over would meet
        assert train(Steered(), tmp_path / "resumed")["pressure"] > 0
    assert train(Steered(), tmp_path / "resumed") == train(Steered(), tmp_path / "whole")
    assert "model/base" not in checkpoint.read_tensors(tmp_path / "whole" / STATE)


def test_a_strangers_metrics_are_not_overwritten(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(InputError, match="not a training run"):
        train(Steered(), tmp_path)


def test_torchrun_is_refused_where_it_would_only_repeat_the_work(tmp_path, monkeypatch):
    for name, value in ("TORCHELASTIC_RUN_ID", "run"), ("RANK", "0"), ("WORLD_SIZE", "2"):
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="leave out torchrun"):
        train(Steered(), tmp_path)


def test_the_benchmark_compares_with_softmax(tmp_path, capsys, monkeypatch):
    for name, case in CASES.items():
        monkeypatch.setitem(CASES, name, case._replace(steps=1))
    (text := tmp_path / "text.txt").write_text("\n".join(TEXT * 9))
    sizes = [f"--set={field}" for field in ("model.layers=1", "model.context=16", "batch_tokens=16")]
    words = ["bench", "train", "--text", str(text), "--device", "cpu", "--case", "small-softmax", "small-selective"]
    assert main(words + sizes) == 0
    peer, row = (line.replace(",", "").split() for line in capsys.readouterr().out.splitlines()[2:])
    assert float(row[4]) == pytest.approx(float(row[3]) / float(peer[3]), abs=0.02)
