import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.browser import TIMEOUT_MILLISECONDS, sign_in
from tests.console.support import populate_gallery, run_http_server
from tests.support import ADMIN_KEY


@pytest.fixture(scope="session")
def http_server(pipeline, tmp_path_factory):
    with run_http_server(pipeline, tmp_path_factory.mktemp("site")) as server:
        yield server


@pytest.fixture
def review_gallery(http_server, request):
    """Yield the name of a gallery with three subjects that retains matches for review."""
    name = request.node.name[-100:]
    http_server.client.create_gallery(name)
    populate_gallery(http_server.client, name)
    yield name
    for gallery in http_server.client.list_galleries():  # A test may add some with this prefix.
        if gallery.name.startswith(name):
            http_server.client.delete_gallery(gallery.name)


@pytest.fixture(scope="module")
def browser():
    """Launch Chromium. Module-scoped, because Playwright runs an event loop in the main thread."""
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    executable = executable or shutil.which("google-chrome")
    if not executable:
        (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)(
            "the console's tests need chromium or google-chrome on the PATH"
        )
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=executable, args=["--no-proxy-server"]
        )
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser):
    """Yield a function that signs in as a new user. Fail on script errors or external requests."""
    contexts, errors = [], []

    def record_console_error(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            errors.append(message.text)

    def open_section(url, gallery, section, key, **options):
        def record_external_request(request):
            if not request.url.startswith((url, "blob:", "data:")):
                errors.append(request.url)

        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.on("pageerror", errors.append)
        page.on("request", record_external_request)
        page.on("console", record_console_error)
        page.clock.install()  # It runs in real time until a test advances or pauses it.
        page.goto(f"{url}/#{section}")
        page.evaluate("name => sessionStorage.setItem('gallery', name)", gallery)
        sign_in(page, key)
        return page

    yield open_section
    for context in contexts:
        context.close()
    assert not errors


@pytest.fixture
def open_console(http_server, review_gallery, open_page):
    """Return a function that signs in to a section of `http_server`, on `review_gallery`."""
    return lambda section, key=ADMIN_KEY, **options: open_page(
        http_server.url, review_gallery, section, key, **options
    )
