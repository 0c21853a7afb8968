import pytest
import torch

import heedful
from heedful.loading import WEIGHTS
from heedful.training.lm import scoring
from heedful.training.lm.corpus import read_documents

pytestmark = pytest.mark.parametrize("name", ["selective", "dilution"])

PROSE = "It was late in the evening when the old man came to the door of the house, and he asked for a glass of water."


def test_it_is_small_and_of_the_promised_kind(name):
    assert sum(file.stat().st_size for file in (WEIGHTS / name).iterdir()) <= 11e6
    config = heedful.load(name).config
    assert (config.operators, config.positions, config.context, config.qk_norm) == ((name,), "none", 16384, True)


def test_it_knows_english(name):
    model = heedful.load(name)
    jumbled = " ".join(sorted(PROSE.split()))
    good, bad = (scoring.score(model, scoring.cut(model, [text], 100)).bits_per_byte for text in (PROSE, jumbled))
    assert good < 1.2 < 2 < bad


def test_it_copies_from_far_back(name):
    model = heedful.load(name)
    secret = torch.randint(300, 8000, (12,), generator=torch.Generator().manual_seed(0)).tolist()
    ids = torch.tensor([[model.tokenizer.bos, *secret, *model.tokenizer.encode(f" {PROSE}" * 40), *secret]])
    assert (model(ids)[0, -9:-1].argmax(-1) == ids[0, -8:]).sum() >= 6


@pytest.mark.shared
def test_its_loss_on_held_out_books(name, shared_data):
    """A sample of the windows; `heedful eval loss` scores them all."""
    model = heedful.load(name)
    windows = scoring.cut(model, read_documents([shared_data / "books/valid.tar.xz"]), 2048)
    assert scoring.score(model, windows[50::100]).bits_per_byte < 1.4
