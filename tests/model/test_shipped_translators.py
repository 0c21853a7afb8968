import functools
import random
import re

import pytest
import torch

import heedful
from heedful.loading import WEIGHTS
from heedful.training.translation.corpus import Corpus
from heedful.training.translation.evaluate import HeldOut

load = functools.cache(heedful.load)


@pytest.mark.parametrize("name", ["en-fr", "fr-en"])
def test_a_model_is_small_and_credits_its_data(name):
    assert sum(path.stat().st_size for path in (WEIGHTS / name).iterdir()) <= 6_500_000
    assert "Tatoeba" in (WEIGHTS / name / "README.md").read_text(encoding="utf-8")
    assert load(name).pairs == [tuple(name.split("-"))]


@pytest.mark.parametrize(
    ("name", "source", "target", "links"),
    [
        ("en-fr", "I have a red car.", "J'ai une voiture rouge.", {" voiture": " car", " rouge": " red"}),
        ("fr-en", "J'ai une voiture rouge.", "I have a red car.", {" red": " rouge", " car": " voiture"}),
    ],
)
def test_attention_crosses_where_the_word_order_does(name, source, target, links):
    model = load(name)
    assert model.translate(source) == target
    alignment = model.align(source, target, model.pairs[0])
    for written, read in links.items():
        row, column = alignment.target_tokens.index(written), alignment.source_tokens.index(read)
        assert (alignment.weights[:, 0, row, column] > 0.5).all()


@pytest.mark.parametrize("beam_size", [1, 4])
def test_neighbours_do_not_change_a_translation(beam_size):
    model = load("en-fr")
    sentences = ["Come in.", ", ".join(["my brother thinks that the old man will sell his house soon"] * 5), "Why?"]
    alone = [model.translate_sentences([sentence], ("en", "fr"), beam_size, 3)[0] for sentence in sentences]
    assert model.translate_sentences(sentences, ("en", "fr"), beam_size, 3) == alone


@pytest.mark.parametrize(
    ("name", "frame"), [("en-fr", "I gave {} books to {} yesterday."), ("fr-en", "J'ai donné {} livres à {} hier.")]
)
def test_new_names_and_numbers_are_copied(name, frame):
    rng = random.Random(0)
    fillers = [(str(rng.randrange(100, 10**6)), who) for who in ["Mira", "Okonkwo", "Zoë", "Svetlana", "Nguyen"] * 4]
    for (number, who), text in zip(fillers, load(name).translate(frame.format(*each) for each in fillers), strict=True):
        assert {number, who} <= set(re.findall(r"\w+", text))


def test_every_clause_of_a_long_sentence_is_translated():
    clauses = [f"my sister bought {number} apples at the market" for number in range(101, 131)]
    assert re.findall(r"\d+", load("en-fr").translate(", ".join(clauses) + ".")) == list(map(str, range(101, 131)))


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.bfloat16), *(pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in (None, torch.float16))],
)
def test_other_devices_and_types(device, dtype):
    assert heedful.load("en-fr", device, dtype).translate("I have a red car.") == "J'ai une voiture rouge."


@pytest.mark.shared
def test_en_fr_reaches_its_bleu(shared_data):
    test = HeldOut(("en", "fr"), Corpus(("en", "fr"), [shared_data / "tatoeba"]).read("test"))
    assert test.score(test.translate(load("en-fr"), 4)).bleu >= 52


def test_numbers_of_two_digits_are_not_lost():
    texts = load("en-fr").translate(["I have 12 cats and 47 dogs.", "We need 18 chairs and 21 tables."])
    assert [re.findall(r"\d+", text) for text in texts] == [["12", "47"], ["18", "21"]]
