"""The Chat view."""

import pytest

from heedful.serve.app import create_app
from tests.chatting import chatting
from tests.live import serving
from tests.tiny import tiny_lm
from tests.viewer.pages import MARKUP, error, expect, press


@pytest.fixture
def page(visit):
    model = chatting(tiny_lm())
    with serving(create_app({"talker": model}, max_context=900)) as url:
        yield visit("", url)


def test_a_chat_model_opens_the_chat_and_each_turn_carries_the_earlier_ones(page):
    expect(page.locator("nav [aria-current]")).to_have_text("Chat")
    question, reply = page.locator(".conversation li").all_text_contents()
    page.get_by_label("Tokens").fill("5")
    page.get_by_role("textbox").fill(MARKUP)
    with page.expect_request("**/v1/chat/completions") as asked:
        press(page, "Send")
    turns = [(message["role"], message["content"]) for message in asked.value.post_data_json["messages"]]
    assert turns == [("user", question), ("assistant", reply), ("user", MARKUP)]
    expect(page.locator(".conversation .user").last).to_have_text(MARKUP)
    expect(page.get_by_role("textbox")).to_have_value("")
    assert page.locator(".tokens").text_content().startswith(f"<s>user: {question}</s>")
    expect(page.locator(".attended li")).to_have_count(6)
    expect(press(page, "New chat").locator(".conversation li")).to_have_count(0)


def test_a_refused_message_stays_in_the_box(page):
    page.get_by_role("textbox").fill("owl " * 2000)
    expect(error(press(page, "Send"))).to_contain_text("900 tokens")
    expect(page.locator(".conversation li")).to_have_count(2)
    expect(page.get_by_role("textbox")).to_have_value("owl " * 2000)
