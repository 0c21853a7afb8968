"""What the browser tests share."""

MARKUP = "<script>alert(1)</script> <img src=x onerror=alert(2)> $x$ &amp;"


def expect(locator):
    from playwright import sync_api  # here, so that the tests can be collected and skipped without it

    return sync_api.expect(locator)


def settle(page):
    """Waits until no work is under way, and what came of it is drawn."""
    page.wait_for_function("() => !document.querySelector('[data-state=busy]')")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()
    return settle(page)


def open_file(page, name, content):
    page.locator("input[type=file]").set_input_files({"name": name, "mimeType": "text/plain", "buffer": content})


def styled(page, selector, name):
    """The value of a CSS variable on each element, 0 where it isn't set."""
    return page.locator(selector).evaluate_all("(all, name) => all.map(e => +e.style.getPropertyValue(name))", name)


def error(page):
    return page.locator("[data-state=error]")
