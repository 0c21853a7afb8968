"""What holds in every view."""

import pytest

import heedful
from heedful.serve.access import Access
from heedful.serve.app import create_app
from tests.live import serving
from tests.viewer.pages import error, expect, press, settle

RESULTS = {
    "generate": ".attended li",
    "chat": ".conversation .assistant",
    "map": ".legend canvas",
    "translate": ".alignment",
    "bags": ".bag .meter",
}


def test_each_view_opens_with_an_example_that_fits_a_dark_phone(visit):
    page = visit("", viewport={"width": 340, "height": 700}, color_scheme="dark")
    for view, result in RESULTS.items():
        page.get_by_role("link", name=view).press("Enter")
        expect(page.locator(result).first).to_be_visible()
        expect(error(settle(page))).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 340, view
        for choice in page.locator("select:visible").all():
            assert choice.bounding_box()["width"] > 80, view
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 20, 22)")


def test_a_view_without_a_model_says_so(visit):
    with serving(create_app({"<b>mine</b>": heedful.load("bags", device="cpu")})) as url:
        page = visit("", url)
        expect(page.locator("nav [aria-current]")).to_have_text("Bags")
        expect(page.get_by_label("Model")).to_have_text("<b>mine</b>")
        for view, kind in [("Chat", "chat model"), ("Map", "language model"), ("Translate", "translator")]:
            page.get_by_role("link", name=view).click()
            expect(page.locator(".notice:visible")).to_contain_text(f"This server has no {kind}")


@pytest.mark.parametrize(("view", "result"), [("generate", ".attended li"), ("map", ".legend canvas")])
def test_a_lost_server_is_reported_and_can_be_tried_again(visit, view, result):
    page = visit(view)
    page.context.set_offline(True)
    page.get_by_role("textbox").fill("Who has the key?")
    expect(error(press(page, view.title()))).to_contain_text("The server doesn’t answer")
    page.context.set_offline(False)
    expect(error(press(page, view.title()))).to_have_count(0)
    expect(page.locator(result).first).to_be_visible()


def test_the_page_asks_for_the_key_once(visit):
    with serving(create_app({"bags": heedful.load("bags", device="cpu")}, access=Access("sesame"))) as url:
        page = visit("", url)
        page.get_by_label("API key").fill("barley")
        expect(press(page, "Open").get_by_role("alert")).to_contain_text("not the server’s key")
        page.get_by_label("API key").fill("sesame")
        expect(press(page, "Open").locator(RESULTS["bags"]).first).to_be_visible()
        page.reload()
        expect(page.locator(RESULTS["bags"]).first).to_be_visible()


def test_the_api_docs_draw_without_any_other_host(browser, server):
    page, asked = browser.new_page(), []
    page.route(lambda url: not url.startswith(server), lambda route: (asked.append(route.request.url), route.abort()))
    page.goto(f"{server}/docs")
    page.get_by_text("/detokenize").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table .response .response-col_status")).to_have_text("200")
    page.close()
    assert asked == []
