import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import heedful
from heedful.model.errors import InputError
from heedful.training.evals import facts, needle
from heedful.training.evals.haystacks import DEPTHS, Planter
from heedful.training.evals.intervals import mean_margin, share_interval
from heedful.training.evals.prefixes import read_all
from heedful.training.evals.reader import Reader
from heedful.training.evals.texts import Texts
from heedful.training.lm.corpus import read_named
from tests.tiny import tiny_lm

WORDING = facts.WORDINGS["keyword"]
FACT = re.compile(r"The secret word of (\w+) is (\w+)\.")
STORY = """The ferry left at six, and nobody on the quay waved. Marta counted the crates twice. Rain had got into
the flour, so the cook swore all the way down the river. By noon the hills were behind them. A boy sold plums from a
boat, and the captain bought the lot. They tied up for the night below a mill. In the morning there was fog on the
water, and they waited for it to lift. The mate mended a sail and told the same tale as always. At last a wind came
up from the west. They reached the town on the third day, in time for the market. """.replace("\n", " ")


class CountingReader(Reader):
    pieces = []  # noqa: RUF012

    def read(self, ids, cache):
        self.pieces.append(ids.numel())
        return super().read(ids, cache)


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("distractors", [False, True])
def test_prompts_hold_their_facts_where_they_say(texts, bos, distractors):
    model, length = tiny_lm(bos=bos), 1500
    planter = Planter(model, WORDING)
    haystacks = planter.natural(texts, 8, length)
    assert len({tuple(haystack.tolist()) for haystack in haystacks}) == 8
    for depth in range(DEPTHS):
        trials = planter.trials(haystacks, length, depth, distractors)
        assert sorted(trials.keywords.tolist()) == list(range(8))
        assert trials.prompts.shape == (8, length - max(map(len, planter.answers)))
        assert ((trials.prompts == model.tokenizer.bos).sum(1) == bos).all()
        for prompt, keyword, decoys in zip(*(part.tolist() for part in vars(trials).values()), strict=True):
            text = model.tokenizer.decode(prompt)
            asked, planted = re.search(r"\nThe secret word of (\w+) is$", text)[1], dict(FACT.findall(text))
            assert planted.pop(asked) == WORDING.keywords[keyword]
            assert sorted(planted.values()) == sorted(WORDING.keywords[decoy] for decoy in decoys)
            assert len({keyword, *decoys}) == 1 + 3 * distractors
            assert "lantern" not in FACT.sub("", text)  # the texts are full of it
            before = text[: text.index(f"The secret word of {asked}")]
            assert abs(len(before) / len(text) - depth / (DEPTHS - 1)) < 0.1
            assert before.endswith(". ") if depth else not before


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.integers(5, 6), min_size=1, max_size=12), min_size=1, max_size=6),
    st.sampled_from(["selective", "dilution", "softmax"]),
)
def test_shared_prefixes_are_read_once_and_change_nothing(rows, operator):
    model = tiny_lm(operator, layers=2)
    prompts = {key: torch.tensor([row, [token + 9 for token in row]]) for key, row in enumerate(rows)}
    reader = CountingReader(model, chunk=4)
    reader.pieces.clear()
    found = {key: features for key, features, _ in read_all(reader, prompts, reader.new_cache(12))}
    for key, prompt in prompts.items():
        torch.testing.assert_close(found[key], model.features(prompt)[:, -1], atol=1e-3, rtol=1e-3)
    assert sum(reader.pieces) == 2 * len({tuple(row[: stop + 1]) for row in rows for stop in range(len(row))})


def test_a_length_is_almost_free_after_its_double():
    planter = Planter(tiny_lm(), WORDING)
    haystacks = planter.filler(8, 4096)
    short, long = planter.trials(haystacks, 2048, 2, False), planter.trials(haystacks, 4096, 1, False)
    assert torch.equal(short.prompts[:, :1950], long.prompts[:, :1950])


@pytest.mark.parametrize(("operator", "bos"), [("selective", True), ("dilution", False)])
def test_scores_equal_those_of_whole_sequences(texts, operator, bos):
    model, length = tiny_lm(operator, layers=1, bos=bos), 96
    [cell] = needle.measure(Reader(model, chunk=32), texts, [length], ["natural"]).cells
    planter, found, logprobs = Planter(model, WORDING), [], []
    assert len(set(map(len, planter.answers))) > 2
    for depth in range(DEPTHS):
        trials, scores = planter.trials(planter.natural(texts, 8, length), length, depth, False), []
        for answer in planter.answers:
            logits = model(torch.cat([trials.prompts, torch.tensor([answer] * 8)], 1))[:, -len(answer) - 1 : -1]
            scores.append(logits.log_softmax(-1)[:, range(len(answer)), answer].sum(1))
        found.append("".join(str(int(hit)) for hit in torch.stack(scores).argmax(0) == trials.keywords))
        logprobs.append(torch.stack(scores)[trials.keywords, range(8)])
    assert cell.found == tuple(found)
    assert cell.logprob == pytest.approx(torch.cat(logprobs).mean().item(), abs=1e-3)


@pytest.mark.parametrize("fact", facts.WORDINGS)
def test_an_untrained_model_is_at_chance(texts, fact):
    result = needle.measure(Reader(tiny_lm(layers=1)), texts, [256], fact=fact)
    assert [cell.trials for cell in result.cells] == [56] * 3
    for cell in result.cells:
        assert cell.interval[0] <= result.chance <= cell.interval[1]
        assert cell.accuracy < 0.25
        assert cell.greedy == 0
    assert [cell.distracted > 0 for cell in result.cells] == [False, False, True]


def test_a_trained_model_finds_the_needle_only_while_it_can_see_it():
    model = heedful.load("selective")
    other = model.encode(
        "It was late when we came to the house, and nobody had thought to light a fire or lay a cloth."
    )

    class Forgetful(Reader):
        def read(self, ids, cache):
            early = torch.tensor(other[cache.length : 24][: ids.shape[1]], dtype=ids.dtype).expand(len(ids), -1)
            return super().read(torch.cat([early, ids[:, early.shape[1] :]], 1), cache)

    [cell] = needle.measure(Forgetful(model), Texts([]), [96], ["filler"]).cells
    assert cell.by_depth[0] <= 0.25
    assert min(cell.by_depth[4:]) == 1
    assert cell.greedy > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["selective", "dilution"])
def test_a_gpu_agrees_with_the_cpu(texts, name):
    readers = (Reader(heedful.load(name, device), 64) for device in ("cpu", "cuda"))
    cpu, gpu = (needle.measure(reader, texts, [160], ["natural"], fact="passkey").cells[0] for reader in readers)
    assert gpu.logprob == pytest.approx(cpu.logprob, abs=0.2)


@pytest.mark.hub
def test_smollm2_finds_the_needle_inside_its_window():
    reader = Reader(heedful.load("HuggingFaceTB/SmolLM2-135M-Instruct"))
    [cell] = needle.measure(reader, Texts([STORY]), [64], ["natural"]).cells
    assert cell.accuracy >= 0.95


def test_lengths_that_cannot_be_run(texts, capsys):
    reader = Reader(tiny_lm(layers=1, max_context=128))
    assert [cell.length for cell in needle.measure(reader, texts, None, ["filler"]).cells] == [128]
    assert "at most 128 tokens" in capsys.readouterr().err
    for lengths, message in (([129], "at most 128"), ([20], "at least")):
        with pytest.raises(InputError, match=message):
            needle.measure(reader, texts, lengths, ["filler"])
    with pytest.raises(InputError, match="too few for a haystack of 128"):
        needle.measure(reader, Texts(["A short text."]), [128], ["natural"])


def test_intervals():
    even = np.eye(8)[:7]  # no haystack stands out, so this is Wilson's interval for 7 of 56
    assert share_interval(even) == pytest.approx((0.0619, 0.2363), abs=1e-4)
    assert share_interval(np.ones((7, 8))) == pytest.approx((0.9358, 1), abs=1e-4)
    low, high = share_interval(np.tile(even[0], (7, 1)))  # as many, but all in one haystack
    assert low < 0.03
    assert high > 0.45
    assert mean_margin([1, 2, 3], [5, 5, 5]) == pytest.approx(4.3027 / 3**0.5, abs=1e-3)
    assert mean_margin([1], [5]) is None


def test_no_training_code_has_the_wording():
    root, words = Path(heedful.__file__).parent / "training", ["secret word", "pass key", *facts.NAMES, *facts.FILLER]
    sources = [path for path in root.rglob("*.py") if path.parent.name not in ("evals", "study", "report")]
    assert len(sources) > 10
    for path in sources:
        assert not [word for word in [*words, "evals.facts", "evals.haystacks"] if word in path.read_text()], path


@pytest.mark.shared
def test_the_books_have_no_fact_and_no_run_of_filler(shared_data):
    pairs = [f"{first} {second}" for first in facts.FILLER for second in facts.FILLER]
    pattern = re.compile("|".join(map(re.escape, [*facts.NAMES, *pairs])))
    books = read_named([shared_data / "books/train-1.tar.xz"])
    assert not Counter(found for _, text in books for found in pattern.findall(text))
