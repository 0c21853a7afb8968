import inspect
import textwrap

import pytest
import torch

import heedful
from heedful.loading import WEIGHTS
from heedful.training.convert.report import comparison, probes
from heedful.training.convert.twins import without_selectors
from heedful.training.evals.reader import Reader

NAME = "smollm2-selective"


def test_it_is_small_and_names_its_base_on_the_hub():
    assert sum(file.stat().st_size for file in (WEIGHTS / NAME).iterdir()) < 4_000_000
    assert '"source": "HuggingFaceTB/SmolLM2-135M-Instruct"' in (WEIGHTS / NAME / "config.json").read_text()


@pytest.mark.hub
def test_it_forgets_most_keys_and_still_predicts_like_its_base():
    model = heedful.load(NAME)
    ids = torch.tensor([model.encode(inspect.getsource(textwrap))[:1024]])
    known = comparison.study(without_selectors(model), {"code": probes.Probe(ids, torch.ones_like(ids).bool())})
    gap = comparison.gap(Reader(model), known["code"])
    assert gap.share < 0.5 and gap.kl < 0.03 and gap.agreement > 0.9
