"""Marian with tiny random weights, and the real t5-small with --hub."""

import http.server
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import threading

import pytest
import sentencepiece
import torch
import transformers

import heedful
from heedful.model.errors import InputError

PAIR = ("en", "fr")
SENTENCES = ["Come in.", "The gate is shut and nobody here has the key to it, so we ask Mira.", "A red car."]


@pytest.fixture(scope="module")
def marian_folder(tmp_path_factory):
    folder, spm = tmp_path_factory.mktemp("marian"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*SENTENCES, "Tom"]),
        model_writer=spm,
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=spm.getvalue())
    tokens = ["</s>", "<unk>", *map(pieces.id_to_piece, range(3, len(pieces))), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"source_lang": "eng", "target_lang": "fra"}))
    for name in ("source.spm", "target.spm"):
        (folder / name).write_bytes(spm.getvalue())
    pad = len(tokens) - 1
    sizes = {f"{side}_{field}": 2 for side in ("encoder", "decoder") for field in ("layers", "attention_heads")}
    config = transformers.MarianConfig(
        vocab_size=len(tokens),
        d_model=16,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        init_std=1.0,
        pad_token_id=pad,
        decoder_start_token_id=pad,
        **sizes,
    )
    torch.manual_seed(0)
    transformers.MarianMTModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def marian(marian_folder):
    return heedful.load(marian_folder)


@pytest.fixture
def copy(marian_folder, tmp_path):
    return shutil.copytree(marian_folder, tmp_path / "copy")


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("beam_size", [1, 3])
def test_neighbours_change_nothing(marian, beam_size):
    together = marian.translate_sentences(SENTENCES, PAIR, beam_size, 2)
    assert together == [marian.translate_sentences([sentence], PAIR, beam_size, 2)[0] for sentence in SENTENCES]
    assert len({texts[0] for texts in together}) == 3


def test_even_random_weights_keep_a_document_whole(marian):
    assert marian.pairs == [PAIR]
    translated = marian.translate("<p>A <b>red</b> car %s Дмитрий 🎁.</p>\n", format="html")
    for kept in ("<p>", "<b>", "</b>", "%s Дмитрий", "🎁", "</p>\n"):
        assert translated.count(kept) == 1
    assert "unk" not in translated


def test_alignment_axes_match_the_tokens(marian):
    alignment = marian.align("A red car.", "Come in.", PAIR)
    assert "".join(alignment.source_tokens) == " A red car.</s>"
    assert "".join(alignment.target_tokens) == " Come in.</s>"
    assert alignment.weights.shape == (2, 2, len(alignment.target_tokens), len(alignment.source_tokens))
    torch.testing.assert_close(alignment.weights.sum(-1), torch.ones(2, 2, len(alignment.target_tokens)))


def test_too_many_tokens_are_refused_and_never_cut(marian):
    with pytest.raises(InputError, match="at most 512"):
        marian.align("car " * 600, "car", PAIR)


def test_a_model_with_several_targets_is_asked_by_token(copy):
    vocabulary = json.loads((copy / "vocab.json").read_text())
    renamed = dict(zip(list(vocabulary)[-3:-1], [">>fra<<", ">>spa<<"], strict=True))
    (copy / "vocab.json").write_text(json.dumps({renamed.get(token, token): n for token, n in vocabulary.items()}))
    model = heedful.load(copy)
    assert model.pairs == [PAIR, ("en", "es")]
    assert model.align("car", "car", ("en", "es")).source_tokens[0] == ">>spa<<"


def test_code_in_the_folder_is_not_run(copy):
    (copy / "own.py").write_text("raise SystemExit('this ran')")
    edit(copy / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForSeq2SeqLM": "own.Model"})
    assert type(heedful.load(copy).network) is transformers.MarianMTModel


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickled weights are not read"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "transformers cannot load it"),
        (lambda f: (f / "source.spm").unlink(), "transformers cannot load it"),
        (lambda f: edit(f / "config.json", model_type="bert"), "is a bert model; the architectures are .*marian"),
        (lambda f: edit(f / "config.json", decoder_layers=3), "its weights lack"),
        (lambda f: edit(f / "tokenizer_config.json", target_lang=None), "does not give source_lang and target_lang"),
    ],
)
def test_a_bad_folder_gets_one_line(copy, damage, message):
    damage(copy)
    with pytest.raises(InputError, match=message) as caught:
        heedful.load(copy)
    assert str(copy) in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("source", ["en-rf", "./runs/mine", "/no/such", "runs/mine", "a/b/c"])
def test_a_mistyped_name_or_path_stays_off_the_network(source, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("heedful.loading.fetch", lambda *_: pytest.fail("the hub was asked"))
    with pytest.raises(InputError, match="neither a folder nor a shipped model"):
        heedful.load(source)


def fetch_from(port, cache):
    """The error from a fresh process, since the hub's client reads its address on import."""
    code = "from heedful.model import fetch; fetch.PATIENCE = 0.5; fetch.fetch('owner/name', ['config.json'])"
    env = {"PATH": os.environ["PATH"], "HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(cache)}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=50).stderr


def test_a_hub_without_the_model_gets_one_line(tmp_path):
    class Missing(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Missing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        error = fetch_from(server.server_port, tmp_path)
        server.shutdown()
    assert "owner/name is not a folder, and the Hugging Face hub has no such model" in error


def test_a_silent_hub_is_not_waited_for_and_the_cache_serves(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "hub did not answer" in fetch_from(silent.getsockname()[1], tmp_path)
        for name, content in {"refs/main": "abc", "snapshots/abc/config.json": "{}"}.items():
            (path := tmp_path / "hub/models--owner--name" / name).parent.mkdir(parents=True)
            path.write_text(content)
        assert fetch_from(silent.getsockname()[1], tmp_path) == ""


@pytest.mark.hub
def test_t5_small():
    model = heedful.load("google-t5/t5-small")
    assert model.pairs == [("en", "de"), ("en", "fr"), ("en", "ro")]
    assert model.translate("Dear Sam,\n\n  Your %s is here 🎁\n", target="fr") == "Cher Sam,\n\n  Votre %s est ici 🎁\n"
    assert model.translate("The house is <b>small</b>.", target="de", format="html") == "Das Haus ist <b>klein</b>."
    assert model.translate(SENTENCES, target="fr") == [model.translate(text, target="fr") for text in SENTENCES]
