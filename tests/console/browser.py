"""Helpers that drive the console in Chromium, and delay or drop its requests."""

from contextlib import suppress

from playwright.sync_api import Error, expect

from tests.support import encode_image

TIMEOUT_MILLISECONDS = 60_000  # Only bounds a hanging test.
UNDO_SECONDS = 6
REQUEST_TIMEOUT_SECONDS = 10
_DROP_FILES_SCRIPT = """(zone, files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files)
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    zone.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def get_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def get_column(page, title):
    return page.locator(f'td[data-title="{title}"]')


def get_row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def get_top_dialog(page):
    return page.get_by_role("dialog").last


def sign_in(page, secret):
    page.get_by_label("Key", exact=True).fill(secret)
    page.keyboard.press("Enter")


def navigate_to_section(page, section):
    page.get_by_role("link", name=section).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(section)


def drop_images(page, suffix=".jpg", **images):
    files = [(name, list(encode_image(image, suffix))) for name, image in images.items()]
    page.locator(".drop").evaluate(_DROP_FILES_SCRIPT, files)


def expect_review_ready(page, name):
    expect(page.locator(".comparison h2")).to_have_text(name)
    expect(get_button(page, "Confirm")).to_be_enabled()


def expect_no_unrecorded_verdict(page):
    expect(page.locator(":is(#pending, #alerts) > *")).to_have_count(0)


def expect_image_loaded(image):
    expect(image).not_to_have_js_property("naturalWidth", 0)


def skip_seconds(page, seconds):
    """Advance the page's clock, firing each timer that falls due once."""
    page.clock.fast_forward(round(seconds * 1000))


def pause_clock(page):
    """Stop the page's timers, so that no undo or typing period ends until `skip_seconds`."""
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 3)


class HeldRequests:
    """Holds the page's `method` requests to URLs that match `pattern`, until `release_requests`."""

    def __init__(self, page, pattern, method="GET", skip_count=0):
        self._page, self._method, self._skip_count = page, method, skip_count
        self._routes, self._is_released = [], False
        page.route(pattern, self._handle_route)

    def _handle_route(self, route):
        if route.request.method == self._method and not self._is_released:
            self._skip_count -= 1
            if self._skip_count < 0:
                return self._routes.append(route)
        return route.fallback()

    def wait_for_request(self):
        for _ in range(TIMEOUT_MILLISECONDS // 20):
            if self._routes:
                return
            self._page.wait_for_timeout(20)  # Playwright runs handlers only during its own calls.
        raise AssertionError("no request was held")

    def release_requests(self):
        self._is_released = True
        for route in self._routes:
            with suppress(Error):  # The page has aborted it.
                route.continue_()


def drop_response(page, url_pattern, method, skip_count=0):
    """Let the server handle a matching request, and then reset the connection."""
    session = page.context.new_cdp_session(page)

    def handle_response(event):
        nonlocal skip_count
        request_id = {"requestId": event["requestId"]}
        if event["request"]["method"] == method:
            skip_count -= 1
            if skip_count == -1:
                return session.send(
                    "Fetch.failRequest", request_id | {"errorReason": "ConnectionReset"}
                )
        with suppress(Error):  # The page has aborted it.
            session.send("Fetch.continueRequest", request_id)
        return None

    session.on("Fetch.requestPaused", handle_response)
    pattern = {"urlPattern": url_pattern, "requestStage": "Response"}
    session.send("Fetch.enable", {"patterns": [pattern]})
