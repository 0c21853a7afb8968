import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import heedful
from heedful.model.errors import InputError
from heedful.model.translation import beam
from heedful.model.translation.network import Network, NetworkConfig
from heedful.model.translation.recurrent import RecurrentTranslator, TranslatorConfig
from heedful.model.translation.vocabulary import END, PAD, START, UNKNOWN, Vocabulary, normalise

PAIR = ("en", "fr")
SCORES = ["dot", "general", "additive"]
VOCABULARY = Vocabulary.learn(["I see a red car.", "Je vois une voiture rouge.", "Come in!", "Entrez !"], 320)


def tiny_config(score="general"):
    return NetworkConfig(dim=16, hidden=16, encoder_layers=1, encoder_heads=2, score=score)


def tiny_network(score="general", tokens=9, seed=0):
    """Its large weights give sharp, varied predictions, so that searches end and ties are rare."""
    torch.manual_seed(seed)
    network = Network(tiny_config(score), tokens).eval().requires_grad_(False)
    for weight in network.parameters():
        weight.normal_(std=0.5)
    return network.double()


@pytest.fixture(scope="module")
def untrained():
    torch.manual_seed(0)
    config = TranslatorConfig(source="en", target="fr", network=tiny_config())
    return RecurrentTranslator(config, VOCABULARY).place(torch.device("cpu"))


def padded(sentences):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor([*tokens, END]) for tokens in sentences], True, PAD)


def merit(network, source, path):
    """Without any cached state."""
    logits, _, _ = network.decode(torch.tensor([[START, *path]]), network.encode(source))
    return logits[0].log_softmax(-1)[range(len(path) + 1), [*path, END]].sum().item() / (
        len(path) + 1 + beam.LENGTH_OFFSET
    )


@pytest.mark.parametrize("score", SCORES)
def test_steps_with_carried_state_match_one_pass(score):
    network, target = tiny_network(score), torch.tensor([[START, 4, 8, 5], [START, 6, 6, 7]])
    memories = network.encode(padded([[4, 5, 6, 7], [8]]))
    logits, _, weights = network.decode(target, memories)
    carried = None
    for step in range(4):
        logit, carried, weight = network.decode(target[:, step : step + 1], memories, carried)
        torch.testing.assert_close(logit[:, 0], logits[:, step])
        torch.testing.assert_close(weight[:, :, 0], weights[:, :, step])
    assert weights[:, 1, :, 2:].count_nonzero() == 0


def test_the_weights_returned_are_those_that_formed_the_context():
    network, joined = tiny_network(), []
    for layer in network.decoder:
        layer.join.register_forward_pre_hook(lambda _, inputs: joined.append(inputs[0]))
    memories = network.encode(padded([[4, 5, 6]]))
    _, _, weights = network.decode(torch.tensor([[START, 7]]), memories)
    for inputs, weight, memory in zip(joined, weights, memories, strict=True):
        torch.testing.assert_close(inputs[..., 16:], weight @ memory.items)


@pytest.mark.parametrize("seed", range(3))
def test_a_beam_wide_enough_ranks_every_translation(monkeypatch, seed):
    monkeypatch.setattr(beam, "longest_translation", lambda tokens: 2)
    network, source = tiny_network(tokens=6, seed=seed), padded([[4, 5, 4]])
    every = [list(path) for length in (1, 2) for path in itertools.product([4, 5], repeat=length)]
    every.sort(key=lambda path: -merit(network, source, path))
    assert beam.beam_search(network, source, 16) == [every]


@pytest.mark.parametrize("seed", range(3))
def test_a_beam_of_one_is_greedy(seed):
    network, source, path = tiny_network(seed=seed), padded([[4, 5, 6]]), []
    while len(path) < beam.longest_translation(4):
        logits = network.decode(torch.tensor([[START, *path]]), network.encode(source))[0][0, -1]
        logits[[PAD, UNKNOWN, START] + [END] * (not path)] = -math.inf
        if logits.argmax() == END:
            break
        path.append(int(logits.argmax()))
    assert beam.beam_search(network, source, 1) == [[path]]


@given(
    st.lists(st.lists(st.integers(4, 8), min_size=1, max_size=4), min_size=2, max_size=3),
    st.integers(1, 4),
    st.sampled_from(SCORES),
    st.integers(0, 20),
)
def test_neighbours_do_not_change_a_search(sentences, width, score, seed):
    network = tiny_network(score, seed=seed)
    alone = [beam.beam_search(network, padded([tokens]), width)[0] for tokens in sentences]
    assert beam.beam_search(network, padded(sentences), width) == alone


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁\ufffd")))
def test_any_text_survives_the_vocabulary(text):
    tokens = VOCABULARY.encode(text)
    assert UNKNOWN not in tokens
    assert VOCABULARY.decode(tokens) == normalise(text)


def test_half_a_character_is_not_written():
    assert VOCABULARY.decode(VOCABULARY.encode("car 🦉")[:-2]) == "car"


def test_spellings_of_one_sentence_share_their_tokens():
    assert VOCABULARY.encode(" l’e\u0301te\u0301\u202f!") == VOCABULARY.encode("l'été !")


def test_results_keep_their_order_across_batches(untrained, monkeypatch):
    sentences = ["I see a red car.", "", "Come in!", "car", "Come in!"]
    alone = [untrained.translate_sentences([sentence], PAIR, 2, 2)[0] for sentence in sentences]
    monkeypatch.setattr("heedful.model.translation.recurrent.BATCH_TOKENS", 20)
    assert untrained.translate_sentences(sentences, PAIR, 2, 2) == alone
    assert alone[1] == [""]


def test_an_alignment_has_a_label_for_each_row_and_column(untrained):
    alignment = untrained.align("I see a red car.", "Entrez !", PAIR)
    assert "".join(alignment.source_tokens) == " I see a red car.</s>"
    assert "".join(alignment.target_tokens) == " Entrez !</s>"
    assert alignment.weights.shape == (2, 1, len(alignment.target_tokens), len(alignment.source_tokens))
    torch.testing.assert_close(alignment.weights.sum(-1), torch.ones(alignment.weights.shape[:3]))


@pytest.mark.parametrize(("sentence", "message"), [("car " * 2000, "the limit is 1024"), ("a\ud800", "surrogate")])
def test_a_sentence_is_refused_and_never_cut(untrained, sentence, message):
    with pytest.raises(InputError, match=message):
        untrained.translate_sentences([sentence], PAIR, 1)
    with pytest.raises(InputError, match=message):
        untrained.align(sentence, "Entrez !", PAIR)


@pytest.mark.parametrize("content", [b"", b"not a tokenizer"])
def test_a_damaged_tokenizer_is_named(untrained, tmp_path, content):
    untrained.save(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(InputError, match="tokenizer"):
        heedful.load(tmp_path)
