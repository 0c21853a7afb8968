import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import heedful
from heedful.cli import main
from heedful.model.translation.vocabulary import PAD
from heedful.training.muon import Muon
from heedful.training.translation.augment import Augmenter
from heedful.training.translation.batches import Batches
from heedful.training.translation.evaluate import HeldOut
from heedful.training.translation.lexicon import Lexicon
from heedful.training.translation.recipe import TranslatorRecipe
from tests.training.interrupts import interrupted_at

CPU = torch.device("cpu")
SUBJECTS = {"Tom sees": "Tom voit", "He wants": "Il veut", "She buys": "Elle achète", "We have": "Nous avons"}
NOUNS = {"car": "voiture", "house": "maison", "flower": "fleur", "dress": "robe", "door": "porte"}
COLOURS = {"red": "rouge", "green": "verte", "black": "noire", "white": "blanche"}
PAIRS = [
    (f"{subject} a {colour} {noun}.", f"{SUBJECTS[subject]} une {NOUNS[noun]} {COLOURS[colour]}.")
    for subject, noun, colour in itertools.product(SUBJECTS, NOUNS, COLOURS)
]
TINY = ["model.dim=32", "model.hidden=32", "model.encoder_layers=1", "batch_tokens=200", "schedule.warmup=5"]


@pytest.fixture
def table(tmp_path):
    (tmp_path / "pairs.tsv").write_text("\n".join(map("\t".join, PAIRS)), encoding="utf-8")
    return str(tmp_path / "pairs.tsv")


def train(table, out, *fields, options=()):
    settings = [f"--set={field}" for field in [*TINY, *fields]]
    command = ["train", "translator", "--data", table, "--source=en", "--target=fr", "--device=cpu"]
    return main([*command, f"--out={out}", *settings, *options])


@pytest.mark.parametrize("score", ["dot", "general", "additive"])
def test_each_score_learns_to_translate_and_to_align(table, tmp_path, capsys, score):
    assert train(table, tmp_path / "run", "schedule.steps=100", options=["--score", score]) == 0
    assert float(re.findall(r"BLEU (\S+)", capsys.readouterr().out)[-1]) > 90  # on the held-out sentences

    model = heedful.load(tmp_path / "run")
    assert model.config.network.score == score
    alignment = model.align("He wants a red car.", "Il veut une voiture rouge.", ("en", "fr"))
    read = [alignment.source_tokens[column] for column in alignment.weights.mean((0, 1)).argmax(1)]
    assert read[3:5] == [" car", " red"]

    assert main(["eval", "translator", f"--model={tmp_path / 'run'}", "--data", table]) == 0
    assert re.search(r"80 sentences.*\nBLEU (9\d|100)\..*\nchrF (9\d|100)\.", capsys.readouterr().out)


def test_an_interrupted_run_resumes_exactly(table, tmp_path):
    fields = ["schedule.steps=12", "schedule.save_every=5", "model.dropout=0.1"]
    assert train(table, tmp_path / "whole", *fields) == 0
    with interrupted_at(TranslatorRecipe, 7):
        assert train(table, tmp_path / "parts", *fields) == 130
    assert train(table, tmp_path / "parts", *fields) == 0
    whole, parts = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "parts"))
    assert whole == parts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--source=English"], "source: "),
        (["--set=model.dim=30"], "multiple of twice encoder_heads"),
        (["--set=vocabulary=300", "--set=max_tokens=8"], "every pair is longer than max_tokens"),
    ],
)
def test_bad_settings_are_named_and_leave_no_run(table, tmp_path, capsys, options, message):
    assert train(table, tmp_path / "run", options=options) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_an_overlong_pair_is_left_out_aloud(table, tmp_path, capsys):
    with (tmp_path / "pairs.tsv").open("a") as file:
        file.write(f"\nA long one.\t{'la ' * 200}")
    assert train(table, tmp_path / "run", "schedule.steps=1") == 0
    assert "longer than max_tokens (128): 1" in capsys.readouterr().err


def test_eval_names_the_pairs_on_offer(table, capsys):
    assert main(["eval", "translator", "--data", table, "--target=de"]) == 1
    assert "translates: en-fr" in capsys.readouterr().err


@pytest.mark.hub
def test_the_benchmark_prints_both_scores(table, capsys):
    assert main(["bench", "translator", "--data", table, "--beam-size=2"]) == 0
    output = capsys.readouterr().out
    assert "over HTTP: median" in output
    assert [float(bleu) > 30 for bleu in re.findall(r"BLEU ([\d.]+)", output)] == [True, True]


def test_any_reference_counts_and_a_missing_one_does_not():
    one, other, only = "Tu es en retard ce soir .", "Vous êtes en retard ce soir .", "Il pleut très fort ce matin ."
    test = HeldOut(("en", "fr"), [("Late", one), ("Rain", only), ("Late", other)])
    assert test.sources == ["Late", "Rain"]
    assert test.score([other, only]).bleu == test.score([one.upper(), only], lowercase=True).bleu == pytest.approx(100)
    assert test.score([other, "Il pleut"]).bleu < 60  # the brevity penalty


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1), st.integers(1, 60), st.integers(0, 3))
def test_an_epoch_holds_each_pair_once_and_whole(lengths, tokens, epoch):
    pairs = [([row + 1] * source, [row + 1] * target) for row, (source, target) in enumerate(lengths)]
    batches, seen = Batches(pairs, tokens, 0, CPU), []
    for step in range(epoch * len(batches), (epoch + 1) * len(batches)):
        sources, targets = batches.at(step)
        assert len(sources) == 1 or sources.numel() <= tokens
        seen += [tuple(row[row != PAD].tolist() for row in pair) for pair in zip(sources, targets, strict=True)]
    assert sorted(seen) == pairs


@given(st.integers(0, 2**32))
def test_a_rewrite_changes_both_sides_alike(seed):
    """With one language on both sides, every made-up pair must be a copy."""
    sentences = ["Tom has 3 tables.", "I know that Tom is here.", "Is the train late?", "The one is the other.", "."]
    made = Augmenter([(sentence, sentence) for sentence in sentences], seed).make(50)
    assert all(source == target != "" for source, target in made)
    assert len(set(made)) > len(sentences)


def test_the_lexicon_prefers_attention_on_the_translated_token():
    pairs = [([a, b], [b + 10, a + 10]) for a, b in itertools.permutations(range(4, 9), 2)]
    lexicon = Lexicon(Batches(pairs, 8, 0, CPU), 20, CPU)
    source, target, straight = torch.tensor([[4, 5]]), torch.tensor([[15, 14]]), torch.eye(2)[None, None]
    assert lexicon.loss(straight.flip(-1), source, target).max() < 0.1
    assert lexicon.loss(straight, source, target).min() > 3


def test_batched_muon_matches_torch():
    torch.manual_seed(0)
    ours = [torch.randn(shape) for shape in [(8, 16), (8, 16), (16, 8), (1, 8)]]
    theirs, before = ([weight.clone() for weight in ours] for _ in range(2))
    optimizers = Muon(ours, 0.1, 0.1), torch.optim.Muon(theirs, 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for mine, other, start in zip(ours, theirs, before, strict=True):
        assert (mine - other).norm() < 0.03 * (other - start).norm()  # torch's iterations are in bfloat16
