import json
import re

import httpx
import numpy as np
import pytest
from PIL import Image

from tests.tiny import TEXT
from tests.viewer.pages import MARKUP, error, expect, open_file, press, settle

MARGIN, PAD = 76, 8  # pixels to the left of the plot, and above it


def draw(page, text=TEXT[0]):
    page.get_by_label("Text to map").fill(text)
    return press(page, "Map")


def point(page, query, key, length):
    canvas = page.locator(".heatmap canvas").first
    step = (canvas.bounding_box()["width"] - MARGIN - PAD) / length
    canvas.hover(position={"x": MARGIN + (key + 0.5) * step, "y": PAD + (query + 0.5) * step})
    return settle(page)


def values(page):
    return [float(text) for text in page.locator(".readout:visible b").all_text_contents()]


def download(page, name):
    with page.expect_download() as started:
        press(page, f"Download {name}")
    return started.value.path()


def window(page):
    answer = json.loads(download(page, "JSON").read_text())
    return answer["queries"], answer["keys"]


def test_two_models_show_their_values_in_each_view(visit, server):
    page = draw(visit("map"))
    page.get_by_label("Compare with").select_option("dilution")
    expect(settle(page).locator(".overview .filled")).to_have_count(2 * 3 * 4)
    for thumbnail in page.get_by_label("Layer 1, head 2").all():
        thumbnail.check()
    for view in ("history", "plain", "weights"):
        page.get_by_role("radio", name=view).check()
        asked = [{"model": model, "text": TEXT[0], "view": view} for model in ("selective", "dilution")]
        answers = [httpx.post(f"{server}/attention-map", json=body).json() for body in asked]
        expected = [answer["history" if view == "history" else "weights"][1][2][12][7] for answer in answers]
        assert values(point(settle(page), 12, 7, answers[0]["key_length"])) == pytest.approx(expected, rel=0.05)
    expect(page.locator(".readout mark").nth(1)).to_have_text(answers[0]["key_tokens"][7].strip())


def test_pooled_history_leaves_out_the_future(visit, server):
    page, text = visit("map"), " ".join(TEXT * 9)
    page.get_by_label("Model").select_option("dilution")
    page.get_by_role("radio", name="History").check()
    draw(page, text).get_by_label("Layer 1, head 2").check()
    expect(settle(page).locator(".panel:visible")).to_contain_text("A cell is 2 × 2 tokens")
    asked = {"model": "dilution", "text": text, "view": "history", "layers": [1], "heads": [2]}
    whole = np.array(httpx.post(f"{server}/attention-map", json=asked).json()["history"][0][0])
    for query, key, pairs in (200, 200, 3), (200, 100, 4):
        expected = whole[query : query + 2, key : key + 2].sum() / pairs
        assert values(point(page, query + 0.5, key + 0.5, len(whole))) == pytest.approx([expected], rel=0.02)


def test_zooming_from_a_long_file_to_single_tokens(visit):
    page = visit("map")
    open_file(page, "book.txt", " ".join(TEXT * 120).encode())
    expect(page.locator(".panel:visible")).to_contain_text(re.compile(r"A cell is (\d\d) × \1 tokens"))
    (start, length), _ = window(settle(page))
    assert start == 0 and length > 5000

    point(page, length // 4, length // 4 + 20, length)  # just off the diagonal, as a hand would be
    for _ in range(4):
        page.mouse.wheel(0, -320)
    expect(page.locator(".panel:visible")).to_contain_text("A cell is one pair of tokens")
    queries, keys = window(page)
    assert queries == keys and queries[0] == pytest.approx(length / 4, rel=0.05)

    canvas = page.locator(".heatmap canvas").first
    canvas.drag_to(canvas, source_position={"x": 200, "y": 300}, target_position={"x": 300, "y": 300})
    moved_queries, moved_keys = window(page)
    assert moved_queries == queries and moved_keys[0] < keys[0]
    assert window(press(page, "Whole text")) == ([0, length], [0, length])


def test_the_keyboard_chooses_reads_and_zooms(visit):
    page = draw(visit("map"), " ".join(TEXT))
    page.get_by_label("Layer 0, head 0").check()
    page.keyboard.press("ArrowRight")
    expect(page.locator(".panel h3").first).to_have_text("selective, layer 0, head 1")
    (_, length), _ = window(page)
    for key in ("ArrowDown", "ArrowLeft", "+"):
        page.locator(".heatmap canvas").first.press(key)
    expect(page.locator(".readout").first).to_contain_text(
        re.compile(f"Query {length // 2 + 1}.*Key {length // 2 - 1}")
    )
    (start, stop), _ = window(page)
    assert stop - start == pytest.approx(length / 2, abs=2)


def test_markup_stays_text_and_downloads_agree(visit):
    page = draw(visit("map"), MARKUP)
    answer = json.loads(download(page, "JSON").read_text())
    assert "".join(answer["key_tokens"][1:]) == MARKUP
    np.testing.assert_allclose(np.load(download(page, "NumPy")), answer["weights"], atol=1e-6)
    assert Image.open(download(page, "PNG")).format == "PNG"
    expect(point(page, 9, 1, answer["key_length"]).locator(".readout").first).to_contain_text("<script>")


def test_a_translator_has_a_map_but_no_history(visit):
    page = visit("map")
    page.get_by_label("Model").select_option("fr-en")
    answer = json.loads(download(settle(page), "JSON").read_text())
    assert " voiture" in answer["key_tokens"] and " car" in answer["query_tokens"]
    page.get_by_role("radio", name="History").check()
    expect(error(page)).to_contain_text("is for a language model")
