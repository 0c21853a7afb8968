import pytest

from tests.drawing import STROKES, draw, encoded
from tests.viewer.pages import error, expect, open_file, press, settle, styled

DROP = """(target, image) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(image), (byte) => byte.charCodeAt())], "two.png"));
    target.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


def test_each_written_digit_is_read_and_takes_the_most_weight(visit):
    page = press(visit("bags"), "Empty the bag")
    for digit in range(10):
        page.get_by_role("button", name="Erase").press(str(digit))
        expect(settle(page).locator(".verdict strong")).to_have_text(str(digit))
        weights = styled(page, ".bag li", "--heat")
        assert weights.index(max(weights)) == digit and sum(weights) == pytest.approx(1)


def test_drawing_dropping_and_removing(visit):
    page = press(visit("bags"), "Empty the bag")
    page.locator(".bag").evaluate(DROP, encoded(draw(2)))
    expect(page.locator(".verdict strong")).to_have_text("2")

    pad = page.locator(".pad").bounding_box()
    for number, (x, y) in enumerate(STROKES[7]):
        page.mouse.move(pad["x"] + 50 + 15 * x, pad["y"] + 50 + 15 * y)
        if number == 0:
            page.mouse.down()
    page.mouse.up()
    expect(press(page, "Add to the bag").locator(".verdict strong")).to_have_text("7")
    expect(press(page, "Remove your drawing").locator(".verdict strong")).to_have_text("2")


def test_a_file_that_is_no_image_is_named(visit):
    page = visit("bags")
    open_file(page, "<b>notes.png", b"not an image")
    expect(error(page)).to_contain_text("<b>notes.png")
    expect(error(press(page, "Remove <b>notes.png"))).to_have_count(0)
