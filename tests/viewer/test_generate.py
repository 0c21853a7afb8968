import time

import httpx
import pytest

from heedful.serve.engine.runner import Runner
from tests.tiny import TEXT
from tests.viewer.conftest import MAX_CONTEXT
from tests.viewer.pages import MARKUP, error, expect, open_file, press, settle, styled

PROMPT = " ".join(TEXT)
NEW = 20


def generate(page, prompt=PROMPT):
    page.get_by_label("Tokens", exact=True).fill(str(NEW))
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Prompt").fill(prompt)
    return press(page, "Generate")


@pytest.fixture(scope="module")
def details(server):
    parameters = {"max_new_tokens": NEW, "attention": 32, "decoder_input_details": True}
    return httpx.post(f"{server}/generate", json={"inputs": PROMPT, "parameters": parameters}).json()["details"]


def test_a_token_lights_up_what_it_attended_to(visit, details):
    page = generate(visit("generate"))
    assert page.locator(".new").all_text_contents() == [token["text"] for token in details["tokens"]]
    index = next(n for n, token in enumerate(details["tokens"]) if token["text"].strip().isalpha())
    page.locator(".new").nth(index).click()
    page.locator(".new:visible").last.hover()
    assert page.locator(".selected").get_attribute("data-position") != str(details["input_length"] + index)
    page.mouse.move(0, 0)  # back to the pinned token

    attention = details["tokens"][index]["attention"]
    weights = dict(zip(attention["positions"], attention["weights"], strict=True))
    full = max(weight for position, weight in weights.items() if position)
    expected = [min(1, weights.get(position, 0) / full) for position in range(details["input_length"] + NEW)]
    assert styled(page, ".tokens span", "--heat") == pytest.approx(expected, abs=1e-4)


def test_forgotten_tokens_fade_layer_by_layer(visit, server, details):
    ids = [token["id"] for token in details["prefill"] + details["tokens"]]
    died_at = httpx.post(f"{server}/attention-map", json={"token_ids": ids, "view": "history"}).json()["died_at"]
    page = generate(visit("generate"))
    for key, query in [("End", len(ids) - 2), ("ArrowLeft", len(ids) - 3), ("Home", len(ids) - NEW - 1)]:
        page.locator(".transcript").press(key)
        for layer in (0, 2):
            page.get_by_label(f"Layer {layer}").check()
            expected = [death is not None and death <= query for death in died_at[layer]]
            assert any(expected) and styled(settle(page), ".tokens span", "--faded") == expected

    page.get_by_label("Model").select_option("dilution")
    expect(settle(page).locator(".memory")).to_contain_text("Only selective layers forget")
    assert not any(styled(page, ".tokens span", "--faded"))


def test_markup_stays_text(visit):
    page = generate(visit("generate"), MARKUP)
    assert page.locator(".tokens").text_content().startswith(MARKUP)
    expect(page.locator("main script, main img")).to_have_count(0)


def test_a_long_file_is_laid_out_a_page_at_a_time(visit):
    page = generate(visit("generate"))
    open_file(page, "book.txt", b"\xef\xbb\xbf" + f"{PROMPT}\r\n".encode() * 120)
    expect(page.locator(".held")).to_contain_text(f"{120 * (len(PROMPT) + 1):,} characters")
    expect(settle(page).locator(".tokens span")).to_have_count(1500 + NEW)
    page.get_by_role("button", name="earlier tokens").click()
    expect(page.locator(".tokens span")).to_have_count(3000 + NEW)


def test_stop_hangs_up_and_keeps_what_was_written(visit, monkeypatch):
    page, decode = visit("generate"), Runner.decode
    monkeypatch.setattr(Runner, "decode", lambda *arguments: time.sleep(0.3) or decode(*arguments))
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Prompt").press("Control+Enter")
    expect(page.get_by_role("status")).to_have_text("Writing…")
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/generate_stream")):
        press(page, "Stop")
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    expect(page.locator(".memory canvas")).to_have_count(3)


def test_errors_are_in_words(visit):
    page = visit("generate")
    expect(error(generate(page, ""))).to_contain_text("Write a few words")
    expect(error(generate(page, "#" * (MAX_CONTEXT + 1)))).to_contain_text(str(MAX_CONTEXT))
    open_file(page, "old.txt", "déjà vu".encode("cp1252"))
    expect(error(page)).to_contain_text("old.txt is not UTF-8 text")
