import pytest

from heedful.cli import main
from tests.tiny import TEXT


def test_it_times_both_sides_on_one_folder(tmp_path, capsys, monkeypatch):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **shape)).save_pretrained(tmp_path)
    monkeypatch.setattr("heedful.model.lm.LanguageModel.encode", lambda _, text: [ord(it) % 99 for it in text])
    (book := tmp_path / "book.txt").write_text(" ".join(TEXT * 9))
    sizes = ["--new-tokens=3", "--runs=1", "--prefills=70", "--device=cpu"]
    assert main(["bench", "generate", f"--text={book}", f"--model={tmp_path}", *sizes]) == 0
    head, *rows = capsys.readouterr().out.splitlines()
    assert [row[:20].strip() for row in rows] == ["1 × (32 + 3)", "8 × (32 + 3)", "prefill of 70"]
    assert "transformers bfloat16" in head and all(len(row[20:].split()) == 6 for row in rows)
