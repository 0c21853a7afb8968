import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

import heedful
from heedful.model.errors import InputError
from heedful.training.evals import books, loss
from heedful.training.evals.reader import Reader
from heedful.training.evals.texts import Texts
from heedful.training.lm import scoring
from tests.tiny import tiny_lm
from tests.training.evals.conftest import prose


def last_loss(model, ids):
    return cross_entropy(model(torch.tensor([ids[:-1]]))[0, -1], torch.tensor(ids[-1])).item()


@settings(max_examples=12)
@given(st.sampled_from(["selective", "dilution", "softmax"]), st.booleans(), st.integers(1, 13), st.integers(0, 9))
def test_books_equal_scoring_each_token_alone(operator, bos, window, seed):
    model, documents = tiny_lm(operator, layers=2, bos=bos), [prose(1, seed), prose(2, seed + 1)]
    found = books.measure(Reader(model, chunk=5), Texts(documents), window)
    rows, stride = [], max(1, window // 2)
    for ids in map(model.encode, documents):
        for place in range(len(ids) - 1):
            start = max(0, math.ceil((place + 1 - window) / stride) * stride)
            seen = [ids[0] if bos else ids[start], *ids[start + 1 : place + 2]]
            rows.append((place, last_loss(model, ids[: place + 2]), last_loss(model, seen)))
    assert found.lengths == tuple(len(model.encode(text)) - 1 for text in documents)
    assert sum(part.tokens for part in found.stretches) == len(rows)
    for part in found.stretches:
        means = torch.tensor([losses for place, *losses in rows if part.start <= place < part.stop]).mean(0)
        assert [part.whole, part.rolling] == pytest.approx(means.tolist(), abs=2e-3)
        assert part.books == sum(length > part.start for length in found.lengths)
        assert (part.margin is None) == (part.books == 1)


def test_distant_text_helps_where_a_book_repeats_itself():
    passage = prose(12)
    model = heedful.load("selective")
    first, *later = books.measure(Reader(model), Texts([f"{passage} {passage}"]), window=32).stretches
    assert first.harm == 0
    assert later[-2].harm < -1


def test_books_end_at_the_limit(texts, capsys):
    assert books.measure(Reader(tiny_lm()), texts, max_length=100).lengths == (100, 100)
    found = books.measure(Reader(tiny_lm(max_context=64)), texts)
    assert (found.lengths, found.window) == ((64, 64), 16)
    assert "at most 64 tokens" in capsys.readouterr().err
    with pytest.raises(InputError, match="a window can't have 65"):
        books.measure(Reader(tiny_lm(max_context=64)), texts, 65)


@pytest.mark.parametrize("bos", [True, False])
def test_loss_scores_every_byte_once(bos):
    model, documents = tiny_lm(bos=bos), ["A é " + prose(9), "A" + prose(1), "A"]
    model.embedding.weight.zero_()  # every token is then equally likely
    found = loss.measure(Reader(model), Texts(documents), 16)
    unscored = 0 if bos else len(documents)
    assert found.tokens == sum(len(model.tokenizer.encode(text)) for text in documents) - unscored
    size = len("".join(documents).encode()) - unscored
    assert found.bits_per_byte == pytest.approx(found.tokens * math.log2(len(model.tokenizer)) / size)


def test_loss_agrees_with_validation_and_with_eviction():
    model, documents = tiny_lm("selective", "dilution"), [prose(40), prose(3), prose(5)]
    found, windows = loss.measure(Reader(model), Texts(documents), 128), scoring.cut(model, documents, 128)
    nats = sum(cross_entropy(model(scoring.inputs_for(model, w[None]))[0], w, reduction="sum") for w in windows)
    assert found.loss == pytest.approx(nats.item() / found.tokens, abs=1e-4)
    assert found.loss == pytest.approx(scoring.score(model, windows).loss, abs=1e-4)
    sizes = []
    for window in (window for window in windows if len(window) == 128):
        model(scoring.inputs_for(model, window[None]), cache := model.new_cache(128))
        cache.evict()
        sizes.append([layer.size / 128 for layer in cache.layers])
    assert found.alive_by_layer == pytest.approx(torch.tensor(sizes).mean(0).tolist())
    assert found.alive_by_layer[0] < found.alive_by_layer[1] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["selective", "dilution"])
def test_a_gpu_agrees_with_the_cpu(texts, name):
    readers = (Reader(heedful.load(name, device), 512) for device in ("cpu", "cuda"))
    cpu, gpu = (books.measure(reader, texts, 256, 1500).stretches[-1] for reader in readers)
    assert (gpu.whole, gpu.rolling) == pytest.approx((cpu.whole, cpu.rolling), abs=0.03)
