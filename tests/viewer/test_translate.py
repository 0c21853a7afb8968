from tests.viewer.pages import MARKUP, expect, press, settle


def translate(page, text):
    with page.expect_response("**/translate"):
        page.get_by_label("Text to translate").fill(text)
    return settle(page)


def heaviest(page):
    return max(page.locator("[data-weight]").all(), key=lambda span: float(span.get_attribute("data-weight")[:-1]))


def test_a_word_points_to_its_source_and_back(visit):
    page = translate(visit("translate"), "I see a red car.")
    expect(page.locator("output")).to_have_text("Je vois une voiture rouge.")
    page.locator(".alignment").get_by_text("rouge").hover()
    assert heaviest(page).text_content() == "red"
    for key in ("ArrowUp", "Home", "ArrowRight"):
        page.locator(".alignment").press(key)
    assert (page.locator(".selected").text_content(), heaviest(page).text_content()) == ("see", "vois")

    press(page, "⇄ Swap")
    expect(page.get_by_label("Text to translate")).to_have_value("Je vois une voiture rouge.")
    expect(page.locator("output")).to_have_text("I see a red car.")


def test_sentences_come_a_page_at_a_time(visit):
    page = translate(visit("translate"), "Come in. " * 13)
    expect(page.locator(".alignment")).to_have_count(10)
    expect(press(page, "Show more (3 left)").locator(".alignment")).to_have_count(13)
    page.get_by_label("Text to translate").fill("")
    expect(page.locator(".alignment")).to_have_count(0)


def test_markup_stays_text(visit):
    page = translate(visit("translate"), MARKUP)
    expect(page.locator("output")).to_contain_text("<script>")
    expect(page.locator("main script, main img")).to_have_count(0)
