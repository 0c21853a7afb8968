"""lm-evaluation-harness gives a served model the same scores as its own transformers back end gives it."""

import pytest
import torch

import heedful
from heedful.serve.access import Access
from heedful.serve.app import create_app
from tests.foreign import edit_json, save_hugging_face
from tests.live import serving
from tests.tiny import TEXT

CONTEXT = 48  # so short that the documents take several windows
DOCUMENTS = [
    {"question": text[:cut], "endings": [text[cut:], " the owls 🦉.", " a"], "text": " ".join([text] * 3)}
    for text in TEXT
    for cut in (0, text.index(" ", 9))
]
TASKS = {
    "multiple_choice": {"doc_to_choice": "endings", "doc_to_target": 0, "metric_list": [{"metric": "acc"}]},
    "loglikelihood_rolling": {"doc_to_target": "text", "metric_list": [{"metric": "bits_per_byte"}]},
    "generate_until": {
        "doc_to_text": "Say: {{question}}",
        "doc_to_target": "text",
        "metric_list": [{"metric": "exact_match"}],
        "generation_kwargs": {"until": ["e", "\n"], "do_sample": False, "max_gen_toks": 8},
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    folder, pieces = tmp_path_factory.mktemp("llama"), ByteLevelBPETokenizer()
    pieces.train_from_iterator(TEXT * 2, vocab_size=330, special_tokens=["<|end|>"], show_progress=False)
    pieces.save(str(folder / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|end|>").save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(**shape, vocab_size=330, initializer_range=0.3, bos_token_id=None, eos_token_id=0)
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def evaluate(model):
    """By task, the scores and every response."""
    from datasets import Dataset
    from lm_eval import evaluator
    from lm_eval.api.task import ConfigurableTask

    data = {"custom_dataset": lambda **_: {"test": Dataset.from_list(DOCUMENTS)}, "test_split": "test"}
    common = data | {"doc_to_text": "question", "target_delimiter": "", "num_fewshot": 0}
    tasks = {
        kind: ConfigurableTask(config=common | {"task": kind, "output_type": kind} | TASKS[kind]) for kind in TASKS
    }
    found = evaluator.evaluate(model, tasks, bootstrap_iters=0)
    return found["results"], {kind: [sample["filtered_resps"] for sample in found["samples"][kind]] for kind in TASKS}


def test_local_completions_scores_as_transformers_does(folder, monkeypatch):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    scores, responses = evaluate(HFLM(folder, device="cpu", dtype="float32", max_length=CONTEXT))
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    with serving(create_app({folder: heedful.load(folder)}, access=Access("sesame"))) as url:
        options = {"auth_token": "sesame", "batch_size": 4, "max_length": CONTEXT + 2}  # its windows are 2 shorter
        remote = LocalCompletionsAPI(f"{url}/v1/completions", model=folder, **options)
        assert remote.tokenizer_backend == "remote"
        served_scores, served = evaluate(remote)

    assert served["generate_until"] == responses["generate_until"] and any(text for (text,) in served["generate_until"])
    for kind, metric in ("multiple_choice", "acc,none"), ("loglikelihood_rolling", "bits_per_byte,none"):
        torch.testing.assert_close(torch.tensor(served[kind]), torch.tensor(responses[kind]), rtol=0, atol=1e-3)
        assert served_scores[kind][metric] == pytest.approx(scores[kind][metric], rel=1e-5)


def test_a_model_with_a_bos_scores_alike_with_the_documented_options(tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    save_hugging_face(tmp_path, "llama", "metaspace")
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|end|>", tokenizer_class="PreTrainedTokenizerFast")
    asked, folder = [Instance("loglikelihood", {}, ("the owls", " hunt"), 0)], str(tmp_path)
    ((wanted, _),) = HFLM(folder, device="cpu", dtype="float32").loglikelihood(asked)
    with serving(create_app({"llama": heedful.load(folder)})) as url:
        options = {"tokenizer_backend": "huggingface", "tokenizer": folder, "add_bos_token": True}
        ((found, _),) = LocalCompletionsAPI(f"{url}/v1/completions", model="llama", **options).loglikelihood(asked)
    assert found == pytest.approx(wanted, abs=1e-3)
