"""Verdicts in the browser, with concurrent reviewers and an unreliable network."""

import random
import re

import pytest
from playwright.sync_api import expect

from tests.console.browser import (
    REQUEST_TIMEOUT_SECONDS,
    UNDO_SECONDS,
    HeldRequests,
    drop_response,
    expect_no_unrecorded_verdict,
    expect_review_ready,
    get_button,
    get_column,
    navigate_to_section,
    pause_clock,
    skip_seconds,
)
from tests.console.support import create_review, populate_gallery, store_matches
from tests.support import ENROLLED

ANN, BOB, CAT = ENROLLED[:3]
POLL_SECONDS = 1.5


@pytest.fixture
def open_reviewer(open_console, http_server, review_gallery):
    """Return a function that signs a new reviewer in, and returns their page and key name."""

    def open_section(section="review", galleries=(review_gallery,), **options):
        name, secret = http_server.create_key("review", galleries=galleries)
        return open_console(section, secret, **options), name

    return open_section


@pytest.fixture
def list_verdicts(http_server, review_gallery):
    return lambda: [
        (review.subject_id, review.state, review.reviewer, review.note)
        for review in http_server.client.list_reviews(review_gallery)
        if review.state != "waiting"
    ]


@pytest.fixture
def reviews(http_server, review_gallery):
    """Create three waiting reviews. The queue lists them as ANN, BOB, CAT."""
    return [create_review(http_server.client, review_gallery, name) for name in (CAT, BOB, ANN)]


def test_note_survives_colleague_verdict_and_erasure(
    open_reviewer, http_server, review_gallery, reviews, list_verdicts
):
    (page, _), (other_page, other_name) = open_reviewer(), open_reviewer()
    expect_review_ready(page, ANN)
    page.keyboard.type("mcorrect person, ")
    expect_review_ready(other_page, ANN)
    other_page.keyboard.press("c")
    skip_seconds(other_page, UNDO_SECONDS)
    expect(page.get_by_text(f"Confirmed by {other_name}")).to_be_visible()
    page.keyboard.type("no concern, ")
    http_server.client.delete_subject(review_gallery, ANN)
    expect(page.get_by_text("This match is gone")).to_be_visible()
    page.keyboard.type("can proceed")
    expect(page.get_by_label("Note")).to_have_value("correct person, no concern, can proceed")
    expect(page.get_by_label("Note")).to_be_focused()
    expect_no_unrecorded_verdict(page)
    assert list_verdicts() == []


def test_note_can_be_typed_while_match_loads_and_is_kept_per_match(open_reviewer, reviews):
    page, _ = open_reviewer()
    expect_review_ready(page, ANN)
    held = HeldRequests(page, f"**/reviews/{reviews[1].id}")
    page.keyboard.type("nmcan not ")
    held.wait_for_request()
    held.release_requests()
    expect_review_ready(page, BOB)
    page.keyboard.type("recognize\nn")
    expect_review_ready(page, CAT)
    expect(page.get_by_label("Note")).to_have_value("")
    page.keyboard.press("p")
    expect(page.get_by_label("Note")).to_have_value("can not recognize")


def test_text_typed_outside_note_field_records_no_verdict(open_reviewer, reviews, list_verdicts):
    page, _ = open_reviewer()
    expect_review_ready(page, ANN)
    pause_clock(page)
    page.keyboard.type("correct ears, wrong chin")
    expect(page.get_by_text("Shortcuts are off while you type")).to_be_visible()
    expect_no_unrecorded_verdict(page)
    skip_seconds(page, UNDO_SECONDS)
    expect(page.locator(".comparison h2")).to_have_text(ANN)
    assert list_verdicts() == []


def test_random_text_records_no_verdict_while_matches_change(
    open_reviewer, http_server, review_gallery, reviews, list_verdicts
):
    rng, client = random.Random(24), http_server.client
    (page, name), requests = open_reviewer(), []
    page.on("request", lambda request: requests.append(request.method))
    expect_review_ready(page, ANN)
    for _ in range(8):
        page.keyboard.press("m")
        text = page.get_by_label("Note").input_value()
        for _ in range(4):
            store_matches(http_server, review_gallery, rng.choice([ANN, BOB, CAT]))
            waiting = client.list_reviews(review_gallery, state="waiting")
            selected_id = page.locator(".queue [aria-current=true]").evaluate_all(
                "buttons => Number(buttons[0]?.dataset.key)"
            )
            review = next((item for item in waiting if item.id == selected_id), rng.choice(waiting))
            event = rng.choice(["arrive", "confirm", "reject", "erase"])
            if event == "erase":
                client.delete_subject(review_gallery, review.subject_id)
                populate_gallery(client, review_gallery)
            elif event != "arrive":
                getattr(client, f"{event}_review")(review_gallery, review.id)
            chunk = "".join(rng.choices("crnpmuCRNP aeo,.", k=12))
            skip_seconds(page, POLL_SECONDS)
            page.keyboard.type(chunk, delay=5)
            text += chunk
        expect(page.get_by_label("Note")).to_have_value(text)
        store_matches(http_server, review_gallery, ANN)
        newest_id = client.list_reviews(review_gallery)[0].id
        skip_seconds(page, POLL_SECONDS)
        page.locator(f'.queue [data-key="{newest_id}"]').click()
    expect_no_unrecorded_verdict(page)
    assert "POST" not in requests[1:] and name not in str(list_verdicts())


def test_undo_restores_match_and_note_before_anything_is_erased(
    open_reviewer, http_server, review_gallery, reviews, list_verdicts
):
    page, name = open_reviewer()
    expect_review_ready(page, ANN)
    pause_clock(page)
    page.keyboard.type("mtoo tall\nr")
    expect(page.get_by_text(f"Rejecting {ANN}")).to_be_visible()
    skip_seconds(page, UNDO_SECONDS - 1)
    page.keyboard.press("u")
    page.clock.resume()
    skip_seconds(page, UNDO_SECONDS)
    expect_review_ready(page, ANN)
    assert http_server.client.get_review(review_gallery, reviews[-1].id).picture
    page.keyboard.press("r")
    get_button(page, "Sign out").click()  # It sends the pending verdict first.
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert list_verdicts() == [(ANN, "rejected", name, "too tall")]


def test_lost_verdict_stays_on_screen_with_its_match_and_note(
    open_reviewer, reviews, list_verdicts
):
    (page, _), (other_page, other_name) = open_reviewer(), open_reviewer()
    expect_review_ready(page, ANN)
    expect_review_ready(other_page, ANN)
    held = HeldRequests(page, "**/reject", "POST")
    page.keyboard.type("mwrong ears\nrn")
    other_page.keyboard.press("c")
    for reviewer_page in (page, other_page):
        skip_seconds(reviewer_page, UNDO_SECONDS)
    expect(other_page.get_by_text(f"Confirmed {ANN}")).to_be_visible()
    held.wait_for_request()
    held.release_requests()
    failure = re.compile(f"rejection of {ANN} was not recorded.*gate.*{other_name}.*wrong ears")
    expect(page.get_by_role("alert")).to_contain_text(failure)
    navigate_to_section(page, "History")
    expect(get_column(page, "Person")).to_have_count(3)
    skip_seconds(page, 9)
    expect(page.get_by_role("alert")).to_contain_text(failure)
    get_button(page, "Dismiss").click()
    expect(page.get_by_role("alert")).to_have_count(0)
    assert list_verdicts() == [(ANN, "confirmed", other_name, "")]


def test_verdict_with_dropped_response_is_reported_as_unknown_and_retried(
    open_reviewer, reviews, list_verdicts
):
    page, name = open_reviewer()
    expect_review_ready(page, ANN)
    drop_response(page, "*/confirm", "POST")
    page.keyboard.type("msure\nc")
    skip_seconds(page, UNDO_SECONDS)
    expect(page.get_by_role("alert")).to_contain_text(f"{ANN} may not have been recorded")
    get_button(page, "Try again").click()
    expect(page.get_by_text(f"Confirmed {ANN}")).to_be_visible()
    assert list_verdicts() == [(ANN, "confirmed", name, "sure")]


def test_shortcuts_work_on_cyrillic_layout_in_history_dialog(open_reviewer, reviews, list_verdicts):
    page, name = open_reviewer("history")
    get_button(page, BOB).click()
    expect_review_ready(page, BOB)
    session = page.context.new_cdp_session(page)

    def press_key(code, letter):
        event = {"type": "keyDown", "code": code, "key": letter, "text": letter}
        session.send("Input.dispatchKeyEvent", event)

    press_key("KeyM", "ь")
    press_key("KeyL", "д")
    page.keyboard.press("Escape")  # It leaves the field, and does not close the dialog.
    press_key("KeyR", "к")
    skip_seconds(page, UNDO_SECONDS)
    expect(get_column(page, "State")).to_have_text(["Waiting", "Rejected", "Waiting"])
    assert list_verdicts() == [(BOB, "rejected", name, "д")]


def test_stalled_poll_shows_warning_and_queue_recovers(open_reviewer, http_server, review_gallery):
    page, _ = open_reviewer()
    expect(page.get_by_text("No matches are waiting")).to_be_visible()
    held = HeldRequests(page, "**/review-summary")
    held.wait_for_request()
    create_review(http_server.client, review_gallery, ANN)
    skip_seconds(page, REQUEST_TIMEOUT_SECONDS)
    expect(page.get_by_role("alert")).to_contain_text("This screen is not up to date")
    held.release_requests()
    expect_review_ready(page, ANN)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_sign_in_from_second_tab_records_no_verdict_under_its_key(
    open_reviewer, http_server, review_gallery, reviews, list_verdicts
):
    page, _ = open_reviewer()
    expect_review_ready(page, ANN)
    pause_clock(page)
    page.keyboard.press("c")
    other_name, other_secret = http_server.create_key("review", galleries=[review_gallery])
    bearer = {"Authorization": f"Bearer {other_secret}"}
    assert page.context.request.post(f"{http_server.url}/v1/session", headers=bearer).ok
    skip_seconds(page, UNDO_SECONDS)
    expect(page.get_by_text(f"confirmation of {ANN} was not recorded")).to_be_visible()
    expect(page.get_by_text(f"Another tab signed in as {other_name}")).to_be_visible()
    expect(page.locator("aside footer")).to_contain_text(other_name)
    assert list_verdicts() == []


def test_queue_covers_all_galleries_and_drops_erased_one(
    open_reviewer, http_server, review_gallery
):
    client, other_gallery = http_server.client, f"{review_gallery} 2"
    client.create_gallery(other_gallery)
    populate_gallery(client, other_gallery)
    create_review(client, other_gallery, BOB)
    store_matches(http_server, other_gallery, ANN, count=67)
    page, _ = open_reviewer(galleries=[review_gallery, other_gallery])
    expect(page.get_by_text("68 matches waiting")).to_be_visible()
    get_button(page, "Show older matches").click()
    expect(page.locator(".queue strong")).to_have_text([ANN] * 67 + [BOB])
    page.keyboard.press("p")
    expect_review_ready(page, BOB)
    client.delete_gallery(other_gallery)
    expect(page.get_by_text("0 matches waiting")).to_be_visible()
    expect(page.locator("main img")).to_have_count(0)


def test_phone_shows_whole_details_and_verdict_buttons(open_reviewer, http_server, review_gallery):
    metadata = {"history": "word " * 150, "warning": "DO NOT APPROACH"}
    http_server.client.update_subject(review_gallery, ANN, metadata=metadata)
    create_review(http_server.client, review_gallery, ANN)
    page, _ = open_reviewer(viewport={"width": 390, "height": 700})
    expect_review_ready(page, ANN)
    for label in ("Confirm", "Reject"):
        expect(get_button(page, label)).to_be_in_viewport(ratio=1)
    page.get_by_text("DO NOT APPROACH").evaluate("text => text.scrollIntoView({block: 'center'})")
    expect(page.get_by_text("DO NOT APPROACH")).to_be_in_viewport(ratio=1)
    assert page.locator(".details").evaluate("line => line.scrollHeight <= line.clientHeight")
