"""OpenAI's routes, through the real `openai` package and a real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from fastapi.testclient import TestClient
from huggingface_hub import InferenceClient

from heedful.model.text.tokenizer import Tokenizer
from heedful.serve.app import create_app
from tests.chatting import chatting
from tests.live import serving
from tests.scripted import EOS, Scripted, is_empty
from tests.tiny import TEXT, tiny_lm, tiny_tokenizer

SCRIPTS = [  # what the model writes, the options, and the text and reason to expect after at most four tokens
    ([" red", " lan", "tern", " glows"], {"stop": "d lante"}, " re", "stop"),
    ([" lantern"], {"stop": ["tern", "an"]}, " l", "stop"),
    (["a", "b", "#", "#"], {"stop": ["##END"]}, "ab##", "length"),
    (["a", "#", EOS], {"stop": ["##END"]}, "a#", "stop"),
    ([b"\xf0", b"\x9f", b"\xa6", b"\x89"], {}, "🦉", "length"),
    ([b"\xe9", b"\xac", b"\xb1"], {}, "鬱\ufffd", "length"),
    ([" very", " cold", EOS], {}, " very cold", "stop"),
    (["a", EOS], {"extra_body": {"ignore_eos": True}}, "aa", "length"),
    (["up", "\u2029", "\x85\n\n", "down"], {}, "up\u2029\x85\n\ndown", "length"),
]
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai says so of completions

ASK = [{"role": "user", "content": "Who has the key?"}]
MODEL = chatting(tiny_lm("selective", "dilution", "softmax"))


@pytest.fixture(scope="module")
def app():
    scripted = {str(number): chatting(Scripted(*case[0])) for number, case in enumerate(SCRIPTS)}
    return create_app({"org/tiny": MODEL, "plain": tiny_lm()} | scripted, max_context=512, cache_gib=0.25)


@pytest.fixture(scope="module")
def url(app):
    with serving(app) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def complete(client, prompt="Snow is", **options):
    return client.completions.create(**{"model": "org/tiny", "prompt": prompt, "temperature": 0} | options)


def chat(client, messages=ASK, **options):
    usual = {"model": "org/tiny", "messages": messages, "temperature": 0, "max_tokens": 6}
    return client.chat.completions.create(**usual | options)


def exact_logprobs(ids):
    """[length - 1, vocabulary], without the engine."""
    return MODEL(torch.tensor([ids]))[0, :-1].log_softmax(-1)


@pytest.mark.parametrize("number", range(len(SCRIPTS)))
def test_text_is_the_same_whole_and_streamed_on_both_routes(client, number):
    _, options, text, reason = SCRIPTS[number]
    options = options | {"model": str(number), "max_tokens": 4}
    for ask, whole, piece in [
        (complete, lambda choice: choice.text, lambda choice: choice.text),
        (chat, lambda choice: choice.message.content, lambda choice: choice.delta.content),
    ]:
        answer, chunks = ask(client, **options), [chunk.choices[0] for chunk in ask(client, stream=True, **options)]
        assert whole(answer.choices[0]) == "".join(map(piece, chunks)) == text
        assert [chunk.finish_reason for chunk in chunks] == [None] * (answer.usage.completion_tokens - 1) + [reason]
        assert answer.choices[0].finish_reason == reason


def test_models_are_listed_and_found_with_a_slash_in_their_name(client):
    assert [model.id for model in client.models.list()][:2] == ["org/tiny", "plain"]
    assert client.models.retrieve("org/tiny").max_model_len == 512
    for absent in lambda: client.models.retrieve("gpt-4"), lambda: chat(client, model="../weights/selective"):
        with pytest.raises(openai.NotFoundError) as refusal:
            absent()
        assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="Not Found"):
        client.embeddings.create(model="org/tiny", input="Snow")


def test_each_form_of_prompt_and_the_order_of_choices(client):
    prompts, options = ["Snow is", TEXT[0]], {"n": 2, "max_tokens": 3, "extra_body": {"ignore_eos": True}}
    ids = [MODEL.encode(prompt) for prompt in prompts]
    alone = [complete(client, prompt, **options).choices[0].text for prompt in prompts]
    assert complete(client, ids[1], **options).choices[0].text == alone[1] != alone[0]
    for answer in complete(client, prompts, **options), complete(client, ids, **options):
        assert [(choice.index, choice.text) for choice in answer.choices] == [(i, alone[i // 2]) for i in range(4)]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids[0]) + len(ids[1]), 12)


def test_a_seed_repeats_separate_draws_whole_and_streamed(client):
    options = {"n": 3, "temperature": 1.5, "seed": -31, "echo": True, "logprobs": 1}
    whole = complete(client, ["Snow is", "Who has"], **options)
    *chunks, last = complete(
        client, ["Snow is", "Who has"], stream=True, stream_options={"include_usage": True}, **options
    )
    assert len({choice.text for choice in whole.choices}) == 6 and {chunk.id for chunk in chunks} == {last.id}
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        for field in "tokens", "text_offset", "token_logprobs":
            joined = [value for piece in own for value in getattr(piece.logprobs, field)]
            assert joined == pytest.approx(getattr(choice.logprobs, field), abs=1e-4)


@pytest.mark.parametrize("options", [{"max_tokens": 0}, {"max_tokens": 2, "top_p": 0.05, "temperature": 0.5}])
@pytest.mark.parametrize("prompt", ["Owls 🦉 hunt at dusk", " ".join(TEXT * 3)], ids=len)
def test_a_prompt_is_scored_from_the_raw_distribution_also_when_it_was_seen_before(client, prompt, options):
    ids = MODEL.encode(prompt)
    cold, warm = (complete(client, prompt).choices[0].text for _ in range(2))
    (choice,) = complete(client, prompt, echo=True, logprobs=3, **options).choices
    found, exact = choice.logprobs, exact_logprobs(ids)
    assert cold == warm and choice.text.startswith(prompt) and found.token_logprobs[0] is found.top_logprobs[0] is None
    assert {*map(len, dict(found).values())} == {len(ids) + options["max_tokens"]}
    assert found.token_logprobs[1 : len(ids)] == pytest.approx(exact[range(len(exact)), ids[1:]].tolist(), abs=1e-3)
    best = [max(top.values()) for top in found.top_logprobs[1 : len(ids)]]
    assert best == pytest.approx(exact.amax(-1).tolist(), abs=1e-3)
    for token, start in list(zip(found.tokens, found.text_offset, strict=True))[1 : len(ids)]:
        assert prompt[start] == "🦉" if token.startswith("<0x") else prompt.startswith(token, start)


def test_the_end_token_has_its_entry_and_ids_get_no_bos(client):
    (choice,) = complete(client, [[4]], model="6", max_tokens=1, echo=True, logprobs=1).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == (" cold", [" cold", "</s>"], [0, 5])
    assert choice.logprobs.token_logprobs[1] == max(choice.logprobs.top_logprobs[1].values())


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_and_biases_shift_the_choice_but_not_the_logprobs(client, penalty):
    favoured = {str(token): 100 for token in range(300, 304)}
    (choice,) = complete(client, max_tokens=12, logit_bias=favoured, logprobs=0, **{penalty: 2}).choices
    ids, counts, scores = MODEL.encode("Snow is"), torch.zeros(4), []
    for _ in range(12):
        raw = exact_logprobs([*ids, 0])[-1, 300:304]
        best = int((raw - 2 * (counts if penalty == "frequency_penalty" else counts.sign())).argmax())
        ids, counts[best] = [*ids, 300 + best], counts[best] + 1
        scores.append(raw[best].item())
    assert choice.text == tiny_tokenizer().decode(ids[-12:]) and counts.count_nonzero() > 1
    assert choice.logprobs.token_logprobs == pytest.approx(scores, abs=1e-3)


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-9}, {"top_p": 1e-9}, {"top_p": 0}, {"extra_body": {"min_p": 1}}]
)
def test_extreme_sampling_is_greedy(client, options):
    assert complete(client, **{"temperature": 1} | options).choices == complete(client).choices


def test_a_seeded_chat_is_the_same_among_unseeded_ones(client):
    def reply(seed):
        return chat(client, temperature=0.9, seed=seed, max_tokens=20).choices[0].message.content

    alone = reply(31)
    with ThreadPoolExecutor(6) as pool:
        seeded, *others = pool.map(reply, [31] + [None] * 5)
    assert seeded == alone and alone not in others


def test_neutral_values_change_nothing(client):
    sampled, neutral = {"temperature": 1, "seed": 3}, {"best_of": 1, "suffix": None, "user": "me", "stop": None}
    for top_k in -1, 0, 700_000:
        extras = {"top_k": top_k, "repetition_penalty": 1.0, "new": 1}
        assert complete(client, **sampled, **neutral, extra_body=extras).choices == complete(client, **sampled).choices


def test_a_chat_has_one_bos_and_reads_parts_and_developers(client, url):
    plain = [{"role": "system", "content": "Be\nbrief"}, *ASK]
    parts = [{"role": "developer", "content": [{"type": "text", "text": text} for text in ("Be", "brief")]}, *ASK]
    ids = httpx.post(f"{url}/tokenize", json={"messages": parts}).json()["tokens"]
    answer = chat(client, parts, max_tokens=9, max_completion_tokens=5, logprobs=True, top_logprobs=2)
    assert ids == MODEL.encode_chat(plain) and ids.count(MODEL.bos) == 1 and answer.usage.prompt_tokens == len(ids)
    (choice,), (same,) = answer.choices, complete(client, ids, max_tokens=5, logprobs=0).choices
    scores = choice.logprobs.content
    assert (
        choice.message.content
        == same.text
        == bytes(b for score in scores for b in score.bytes).decode(errors="replace")
    )
    assert [score.logprob for score in scores] == pytest.approx(same.logprobs.token_logprobs, abs=1e-4)
    assert all(len(score.top_logprobs) == 2 and score.top_logprobs[0].token == score.token for score in scores)


def test_a_chat_without_a_limit_runs_to_the_end_of_the_context(client):
    assert chat(client, model="8", max_tokens=None).usage.total_tokens == 512
    assert complete(client, model="8").usage.completion_tokens == 16
    assert complete(client, [5] * 509, model="8").usage.completion_tokens == 3


def test_the_stream_helper_and_the_hub_client_put_a_chat_together(client, url, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    expected, options = chat(client).choices[0].message.content, {"messages": ASK, "temperature": 0, "max_tokens": 6}
    with client.chat.completions.stream(model="org/tiny", n=2, logprobs=True, **options) as stream:
        stream.until_done()
        choices = stream.current_completion_snapshot.choices
    found = [(choice.message.role, choice.message.content, len(choice.logprobs.content)) for choice in choices]
    assert found == [("assistant", expected, 6)] * 2
    hub = InferenceClient(url, api_key="unused")
    assert hub.chat_completion(**options).choices[0].message.content == expected
    assert "".join(chunk.choices[0].delta.content for chunk in hub.chat_completion(stream=True, **options)) == expected


def test_a_stream_on_the_wire(url):
    for asked in {"model": "8"}, {"attention": 1, "ignore_eos": True}:  # a scripted model attends to nothing
        answer = httpx.post(f"{url}/v1/completions", json={"prompt": "a", "stream": True} | asked)
        *events, done, rest = answer.content.decode("ascii").split("\n\n")
        assert (len(events), done, rest) == (16, "data: [DONE]", "")
    assert len(json.loads(events[-1].removeprefix("data: "))["choices"][0]["attention"][0]["positions"]) == 1


BOTH = [
    *(("temperature", value) for value in (-1, float("nan"), 10**400)),
    *(("logit_bias", value) for value in ({"4000000": 1}, {"-1": 1}, {"a": 1}, {"5": 101}, [1])),
    *(("stop", value) for value in ([""], ["a"] * 17, "\ud800")),
    *(("max_tokens", value) for value in (-1, 512, 10**400)),
    *(("n", value) for value in (0, 257)),
    ("presence_penalty", 2.1),
    ("top_k", -2),
    ("seed", 2**64),
    ("stop_token_ids", [5]),
    ("continue_final_message", True),
    ("response_format", {"type": "json_object"}),
]
COMPLETIONS = [
    *(("prompt", value) for value in (None, "", [], [[]], ["Good day", ""], [11, 4_000_000], ["a", 1], [1.5], 7)),
    *(("prompt", value) for value in ("a\ud800", "a" * 10**5, ["a"] * 257, [[[1]]], [10**400], {"a": 1})),
    ("logprobs", 21),
    ("best_of", 2),
    ("suffix", "the end"),
]
CHATS = [
    *(("messages", value) for value in (None, [], [{"role": "tool", "content": "a"}], [{"role": "user"}], ASK * 5000)),
    *(("messages", [{"role": "user", "content": c}]) for c in ("\ud800", "a" * 10**5, [{"type": "image_url"}])),
    ("tools", [{"type": "function"}]),
    ("top_logprobs", 2),
    ("chat_template_kwargs", {"messages": []}),
]


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [("completions", *case) for case in BOTH + COMPLETIONS] + [("chat/completions", *case) for case in BOTH + CHATS],
    ids=lambda value: ascii(value)[:22],
)
def test_bad_values_are_refused_by_name_before_a_stream_starts(app, client, route, field, value):
    body = json.dumps({"prompt": "a", "messages": ASK, "stream": True, field: value})
    with pytest.raises(openai.BadRequestError, match=field) as refusal:
        client.post(
            route, content=body.encode(), cast_to=object, options={"headers": {"Content-Type": "application/json"}}
        )
    assert refusal.value.type == "invalid_request_error" and is_empty(app.state.engines["org/tiny"])


def test_limits_are_exact_and_state_the_numbers(client, monkeypatch):
    assert complete(client, [5] * 506, model="8", max_tokens=6).usage.total_tokens == 512
    with pytest.raises(openai.BadRequestError, match=r"506 prompt tokens and max_tokens 7 make 513, over .* 512"):
        complete(client, [5] * 506, max_tokens=7)
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        chat(client, model="plain")
    monkeypatch.setattr("heedful.serve.routes.openai.MAX_TOKENS", 100)
    assert len(complete(client, [5] * 9, n=5, max_tokens=1, echo=True, logprobs=1).choices) == 5
    with pytest.raises(openai.BadRequestError, match="150 tokens and alternatives, and the limit is 100"):
        complete(client, [5] * 9, n=5, max_tokens=1, echo=True, logprobs=2)


def test_a_prompt_that_fits_the_context_but_never_the_cache_is_refused():
    with TestClient(create_app({"tiny": tiny_lm("dilution")}, cache_gib=2**-10)) as client:
        refused, next_one = (client.post("/v1/completions", json={"prompt": [5] * n}) for n in (9000, 9))
    assert (refused.status_code, next_one.status_code) == (400, 200) and "--cache-gib" in refused.text


def test_a_model_without_a_tokenizer_works_on_ids():
    model = tiny_lm(bos=False)
    model.tokenizer = Tokenizer.absent(model.config.vocab_size)
    with TestClient(create_app({"ids": model})) as client:
        body = {"prompt": [7, 8], "echo": True, "logprobs": 1, "max_tokens": 0}
        assert client.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["tokens"] == ["<7>", "<8>"]
        assert client.get("/tokenizer_info").json()["eos_token"] is None
        for path, field in ("/v1/completions", "prompt"), ("/generate", "inputs"), ("/tokenize", "prompt"):
            assert "--tokenizer" in client.post(path, json={field: "Snow"}).text


def test_the_tokenizer_routes_agree_with_each_other(url):
    def post(path, **body):
        return httpx.post(url + path, json=body).json()

    info, text = httpx.get(f"{url}/tokenizer_info").json(), "Snow 🦉 is"
    assert post("/tokenize", prompt=info["eos_token"], add_special_tokens=False)["tokens"] == [MODEL.tokenizer.eos]
    assert post("/tokenize", prompt="", add_special_tokens=False)["tokens"] == []
    found = post("/tokenize", prompt=text, return_token_strs=True)
    assert found["tokens"] == MODEL.encode(text) and found["count"] == len(found["token_strs"])
    assert post("/detokenize", tokens=found["tokens"])["prompt"] == "".join(found["token_strs"]) == "<s>" + text
    assert post("/tokenize", prompt=text * 999)["count"] > found["max_model_len"]
    assert "between 0 and" in post("/detokenize", tokens=[-1])["error"]
    assert "exactly one" in post("/tokenize", prompt="a", inputs="a")["error"]
