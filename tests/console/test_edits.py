"""Edits in the browser, with concurrent users and an unreliable network."""

import re
from datetime import date

from playwright.sync_api import expect

from tests.console.browser import (
    REQUEST_TIMEOUT_SECONDS,
    HeldRequests,
    drop_images,
    drop_response,
    expect_image_loaded,
    get_button,
    get_column,
    get_row,
    get_top_dialog,
    skip_seconds,
)
from tests.console.support import create_review
from tests.support import ENROLLED, load_photo, make_unit_vectors

ANN, BOB, CAT, DAN, EVE = ENROLLED[:5]
POLL_SECONDS = 3


def open_subject(page, subject_id):
    get_button(page, subject_id).click()
    expect(get_button(page, "Save")).to_be_visible()


def save_dialog(page):
    get_button(page, "Save").click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def start_adding_subject(page, subject_id, **images):
    get_button(page, "Add a person").click()
    page.get_by_label("Id", exact=True).fill(subject_id)
    drop_images(page, **images)


def list_subject_ids(http_server, gallery):
    return [subject.subject_id for subject in http_server.client.list_subjects(gallery)]


def test_stale_gallery_form_keeps_colleague_change_and_shorter_retention_asks(
    open_console, http_server, review_gallery
):
    client = http_server.client
    client.update_gallery(review_gallery, review_seconds=0)
    page, other_page = open_console("galleries"), open_console("galleries")
    for admin_page in (page, other_page):
        get_button(get_row(admin_page, review_gallery), "Edit").click()
    expect(page.get_by_label("Keep matches for review")).to_have_value("0")
    other_page.get_by_label("Keep matches for review").select_option(label="1 day")
    other_page.get_by_label("Keep sightings").select_option(label="90 days")
    save_dialog(other_page)
    create_review(client, review_gallery, ANN)
    page.get_by_label("False-match rate").fill("0.02")
    save_dialog(page)
    gallery = client.get_gallery(review_gallery)
    assert (gallery.default_fpir, gallery.review_seconds) == (0.02, 86400)
    assert gallery.sighting_seconds == 90 * 86400

    get_button(get_row(page, review_gallery), "Edit").click()
    page.get_by_label("Keep matches for review").select_option(label="Not at all")
    get_button(page, "Save").click()
    expect(get_top_dialog(page)).to_contain_text("This erases all kept matches")
    get_button(get_top_dialog(page), "Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("Nothing was saved")
    assert len(client.list_reviews(review_gallery)) == 1
    get_button(page, "Save").click()
    get_button(page, "Erase and save").click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert client.list_reviews(review_gallery) == []


def test_stale_subject_form_keeps_colleague_edit_and_reports_conflict(
    open_console, http_server, review_gallery
):
    page, other_page = (open_console("people", http_server.create_key("enroll")[1]) for _ in "ab")

    def edit_as_colleague(subject_id):
        open_subject(page, subject_id)
        open_subject(other_page, subject_id)
        other_page.get_by_label("Detail's value").fill("DO NOT ADMIT")
        save_dialog(other_page)

    edit_as_colleague(ANN)
    day = f"{date.today().year + 2}-06-15"
    page.get_by_label("Expires").fill(day)
    save_dialog(page)
    expect(get_column(page, "Expires").first).to_have_text(f"{day} 23:59:59")
    assert http_server.client.get_subject(review_gallery, ANN).metadata == {"badge": "DO NOT ADMIT"}

    edit_as_colleague(BOB)
    page.get_by_label("Detail's value").fill("visitor")
    get_button(page, "Save").click()
    expect(page.get_by_role("alert")).to_contain_text("“badge” is now “DO NOT ADMIT”")
    assert http_server.client.get_subject(review_gallery, BOB).metadata == {"badge": "DO NOT ADMIT"}
    save_dialog(page)
    assert http_server.client.get_subject(review_gallery, BOB).metadata == {"badge": "visitor"}


def test_delayed_upload_does_not_restore_erased_subject(open_console, http_server, review_gallery):
    page, other_page = open_console("people"), open_console("people")
    open_subject(page, ANN)
    held = HeldRequests(page, "**/photos", "POST", skip_count=1)  # after the dry run
    drop_images(page, second=load_photo(ANN, 1))
    held.wait_for_request()
    expect(get_button(page, "Erase person")).to_be_disabled()
    open_subject(other_page, ANN)
    get_button(other_page, "Erase person").click()
    get_button(other_page, "Erase").click()
    expect(get_column(other_page, "Id")).to_have_text([BOB, CAT])
    with page.expect_response(lambda response: response.request.method == "POST") as response_info:
        held.release_requests()
    assert response_info.value.status == 404
    skip_seconds(page, POLL_SECONDS)
    expect(page.locator("dialog img")).to_have_count(0)
    expect(page.get_by_role("alert")).to_contain_text("This person is no longer here")
    assert list_subject_ids(http_server, review_gallery) == [BOB, CAT]


def test_erase_confirmation_states_current_subject_count(open_console, http_server, review_gallery):
    client, page = http_server.client, open_console("galleries")
    expect(get_row(page, review_gallery)).to_be_visible()
    client.delete_subject(review_gallery, ANN)
    get_button(get_row(page, review_gallery), "Erase").click()
    expect(page.get_by_role("dialog")).to_contain_text("with its 2 people")
    client.import_templates(review_gallery, ["x", "y"], make_unit_vectors(2))
    page.get_by_label("Type its name").fill(review_gallery)
    get_button(page, "Erase gallery").click()
    expect(page.get_by_role("alert")).to_contain_text("Nothing was done")
    expect(page.get_by_role("dialog")).to_contain_text("with its 4 people")
    assert client.get_gallery(review_gallery).subjects == 4


def test_conflicting_photos_show_both_faces_and_nothing_is_stored(
    open_console, http_server, review_gallery
):
    page = open_console("people")
    start_adding_subject(page, "new", own=load_photo(DAN), misfiled=load_photo(ANN))
    get_button(page, "Enrol").click()
    conflict = page.locator(".upload").filter(has_text=f"This looks like {ANN}")
    expect_image_loaded(conflict.get_by_alt_text("This photo"))
    expect_image_loaded(conflict.get_by_alt_text("Enrolled photo"))
    get_button(conflict, "Leave out").click()
    drop_images(page, stranger=load_photo(EVE))
    get_button(page, "Enrol").click()
    expect_image_loaded(page.get_by_alt_text("The other photo").last)
    assert "new" not in list_subject_ids(http_server, review_gallery)
    get_button(page.locator(".upload").last, "Leave out").click()
    get_button(page, "Enrol").click()
    expect(page.get_by_text("new is enrolled, with 1 photo")).to_be_visible()

    drop_images(page, misfiled=load_photo(ANN))
    get_button(page, "Enrol").click()
    get_button(page, "Enrol anyway").click()
    expect(page.get_by_text("new is enrolled, with 2 photos")).to_be_visible()


def test_form_is_locked_during_enrollment_and_dropped_response_is_resolved(
    open_console, http_server, review_gallery
):
    page = open_console("people")
    start_adding_subject(page, DAN, portrait=load_photo(DAN))
    for close_dialog in (lambda: page.keyboard.press("Escape"), get_button(page, "Cancel").click):
        close_dialog()
        get_button(page, "Go back").click()
    held = HeldRequests(page, "**/photos", "POST")
    drop_response(page, "*/photos", "POST", skip_count=1)  # after the dry run
    get_button(page, "Enrol").click()
    held.wait_for_request()
    expect(page.get_by_label("Id", exact=True)).to_be_disabled()
    held.release_requests()
    expect(page.get_by_role("alert")).to_contain_text("may or may not have been done")
    assert DAN in list_subject_ids(http_server, review_gallery)
    get_button(page, "Enrol").click()
    expect(page.get_by_text(f"{DAN} is enrolled, with 1 photo")).to_be_visible()
    get_button(page, "Done").click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_slow_key_creation_cannot_be_cancelled_and_its_secret_is_shown(open_console, http_server):
    page = open_console("keys", permissions=["clipboard-read", "clipboard-write"])
    get_button(page, "New key").click()
    page.get_by_label("Name").fill("slow key")
    page.get_by_role("checkbox", name=re.compile("^admin")).check()
    held = HeldRequests(page, "**/keys", "POST")
    get_button(page, "Create").click()
    held.wait_for_request()
    for _ in range(3):
        page.keyboard.press("Escape")
    page.evaluate("location.hash = 'status'")  # as the Back button does
    expect(page.locator("h1")).to_have_text("Status")
    expect(get_button(page, "Cancel")).to_be_disabled()
    skip_seconds(page, REQUEST_TIMEOUT_SECONDS)
    expect(page.get_by_role("dialog")).to_contain_text("may or may not have been done")
    expect(page.get_by_text("The key slow key may exist")).to_be_visible()
    drop_response(page, "*/keys", "POST")
    held.release_requests()
    with page.expect_event("requestfailed", lambda request: request.method == "POST"):
        get_button(page, "Create").click()
    get_button(page, "Create").click()
    get_button(page, "Copy").click()
    expect(page.get_by_text("Copied")).to_be_visible()
    secret = page.evaluate("navigator.clipboard.readText()")
    assert http_server.request("GET", "/v1/session", secret).json()["name"] == "slow key"
    expect(page.get_by_text("may exist")).to_have_count(0)


def test_erasing_only_subject_of_last_page_shows_previous_page(
    open_console, http_server, review_gallery
):
    subject_ids = [f"p{index:02}" for index in range(48)]
    http_server.client.import_templates(review_gallery, subject_ids, make_unit_vectors(48))
    page = open_console("people")
    get_button(page, "Next page").click()
    open_subject(page, "p47")
    get_button(page, "Erase person").click()
    get_button(page, "Erase").click()
    expect(get_column(page, "Id")).to_have_count(50)
    expect(page.get_by_text("50 people enrolled")).to_be_visible()


def test_subject_is_renamed_and_merged(open_console, http_server, review_gallery):
    http_server.client.enroll(review_gallery, "twin", load_photo(ANN, 1), insist=True)
    page = open_console("people")
    open_subject(page, ANN)
    get_button(page, "Change id").click()
    for new_id in (BOB, ".."):
        page.get_by_label("New id").fill(new_id)
        page.keyboard.press("Enter")
        if new_id == BOB:
            expect(page.get_by_role("alert")).to_contain_text("Someone has this id already")
    open_subject(page, "twin")
    get_button(page, "Merge").click()
    page.get_by_label("Id of the record to keep").fill("..")
    get_button(page, "Compare").click()
    expect(get_top_dialog(page).get_by_alt_text("Enrolled photo")).to_have_count(2)
    get_button(get_top_dialog(page), "Merge").click()
    expect(get_column(page, "Id")).to_have_text(["..", BOB, CAT])
    assert len(http_server.client.get_subject(review_gallery, "..").photos) == 2
