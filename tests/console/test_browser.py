"""End-to-end tests of the console, in headless Chromium against a real server."""

import re
from datetime import date, timedelta

import numpy as np
from playwright.sync_api import expect

from standoff_server.services import cameras
from standoff_server.store.audit.chain import ChainVerification
from standoff_server.store.repositories import quality_flags
from standoff_server.store.repositories.matches import SightingSpan
from tests.console.browser import (
    UNDO_SECONDS,
    HeldRequests,
    drop_images,
    expect_image_loaded,
    expect_no_unrecorded_verdict,
    expect_review_ready,
    get_button,
    get_column,
    get_row,
    navigate_to_section,
    skip_seconds,
)
from tests.console.support import UNSAFE_SUBJECT_ID, create_review, report_camera, store_matches
from tests.support import (
    ENROLLED,
    NON_MATED,
    load_photo,
    make_unit_vectors,
)

ANN, BOB, CAT = ENROLLED[:3]
BLANK_IMAGE = np.full((180, 180, 3), 128, np.uint8)


def test_navigation_follows_key_roles_and_revocation_ends_session(
    open_console, http_server, review_gallery
):
    page = open_console("", "not a key")
    expect(page.get_by_role("alert")).to_contain_text("wrong or revoked")
    name, secret = http_server.create_key("review", galleries=[review_gallery])
    page.get_by_label("Key").fill(secret)
    page.keyboard.press("Enter")
    expect(page.get_by_role("link")).to_have_text(["Review", "History", "Sightings", "Status"])
    page.reload()
    expect(page.get_by_text("No matches are waiting")).to_be_visible()
    script_visible_state = page.evaluate(
        "JSON.stringify([document.cookie, localStorage, sessionStorage])"
    )
    assert (
        secret not in script_visible_state
        and page.context.cookies()[0]["value"] not in script_visible_state
    )
    http_server.client.revoke_key(name)
    expect(page.get_by_role("alert")).to_contain_text("session has ended")
    expect(page.get_by_role("link")).to_have_count(0)


def test_review_queue_updates_and_accepts_keyboard_verdicts(
    open_console, http_server, review_gallery
):
    reviewer, secret = http_server.create_key("review", galleries=[review_gallery])
    page = open_console("review", secret)
    expect(page.get_by_text("No matches are waiting")).to_be_visible()
    create_review(http_server.client, review_gallery, ANN)
    expect_review_ready(page, ANN)
    expect_image_loaded(page.get_by_alt_text("Probe"))
    expect_image_loaded(page.get_by_alt_text("Enrolled photo"))
    expect(page.locator(".chance")).to_contain_text("A stranger would score this well")

    create_review(http_server.client, review_gallery, BOB)
    create_review(http_server.client, review_gallery, CAT)
    expect(page.locator(".queue strong")).to_have_text([CAT, BOB, ANN])
    expect_review_ready(page, ANN)  # New matches do not change the selection.
    page.keyboard.press("n")
    expect_review_ready(page, CAT)
    page.keyboard.press("m")
    page.keyboard.type("correct nose, wrong ears")  # c, r and n must not act as shortcuts.
    page.keyboard.press("Enter")
    page.keyboard.press("r")
    expect_review_ready(page, BOB)
    page.keyboard.press("c")
    expect(page.get_by_text("1 match waiting")).to_be_visible()
    skip_seconds(page, UNDO_SECONDS)
    expect_no_unrecorded_verdict(page)
    assert [
        (review.state, review.reviewer, review.note)
        for review in http_server.client.list_reviews(review_gallery)
    ] == [
        ("rejected", reviewer, "correct nose, wrong ears"),
        ("confirmed", reviewer, ""),
        ("waiting", "", ""),
    ]

    expect_review_ready(page, ANN)
    http_server.client.delete_subject(review_gallery, ANN)
    expect(page.get_by_text("This match is gone")).to_be_visible()
    expect(page.get_by_alt_text("Probe")).to_have_count(0)


def test_conflicting_verdict_does_not_overwrite_first_verdict(
    open_console, http_server, review_gallery
):
    review = create_review(http_server.client, review_gallery, ANN)
    page = open_console("history", http_server.create_key("review")[1])
    get_button(page, ANN).click()
    expect_review_ready(page, ANN)
    HeldRequests(page, "**/review-summary").wait_for_request()
    http_server.client.reject_review(review_gallery, review.id, "too young")
    get_button(page, "Confirm").click()
    skip_seconds(page, UNDO_SECONDS)
    expect(page.get_by_role("alert")).to_contain_text(f"confirmation of {ANN} was not recorded")
    get_button(page, ANN).click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("Rejected by admin.*too young"))
    expect(page.get_by_alt_text("Probe")).to_have_count(0)


def test_history_filters_by_subject_camera_and_day(open_console, http_server, review_gallery):
    for name, camera in ((ANN, "gate"), (BOB, "gate"), (ANN, "yard")):
        review = create_review(http_server.client, review_gallery, name, camera)
    http_server.client.update_subject(review_gallery, ANN, metadata={"name": "Łukasz O\u2019Bjørn"})
    page = open_console("history")
    expect(get_column(page, "Person")).to_have_text([ANN, BOB, ANN])
    page.get_by_label("Person").fill("LUKASZ o'bjorn")
    expect(get_column(page, "Camera")).to_have_text(["yard", "gate"])
    page.get_by_label("Camera").select_option("yard")
    expect(get_column(page, "Camera")).to_have_text(["yard"])
    day = review.time.astimezone().date()
    page.get_by_label("Day").fill(str(day - timedelta(1)))
    expect(page.get_by_role("heading", name="No matches")).to_be_visible()
    page.get_by_label("Day").fill(str(day))
    expect(get_column(page, "Camera")).to_have_text(["yard"])


def test_people_page_paginates_and_searches_subjects(open_console, http_server, review_gallery):
    http_server.client.import_templates(
        review_gallery, [f"p{index:03}" for index in range(60)], make_unit_vectors(60)
    )
    http_server.client.update_subject(review_gallery, "p059", metadata={"name": "Zoë Ångström"})
    page = open_console("people", http_server.create_key("enroll")[1])
    expect(page.get_by_text("63 people enrolled")).to_be_visible()
    get_button(page, "Next page").click()
    expect(get_column(page, "Id")).to_have_count(13)
    get_button(page, "Previous page").click()
    expect(get_column(page, "Id")).to_have_count(50)
    page.get_by_label("Find").fill("zoe ang")
    expect(get_column(page, "Id")).to_have_text(["p059"])
    page.get_by_label("Find").fill("nobody at all")
    expect(page.get_by_text("Nobody found")).to_be_visible()


def test_add_subject_dialog_shows_each_rejection_reason(open_console, http_server, review_gallery):
    page = open_console("people")
    get_button(page, "Add a person").click()
    page.get_by_label("Id", exact=True).fill(ANN)
    get_button(page, "Add a detail").click()
    page.keyboard.type("room")
    page.keyboard.press("Tab")
    page.keyboard.type("12")
    new_subject_id = ENROLLED[3]
    drop_images(page, wall=BLANK_IMAGE, portrait=load_photo(new_subject_id))
    page.locator("[type=file]").set_input_files({"name": "cv", "mimeType": "", "buffer": b"text"})
    get_button(page, "Enrol").click()
    expect(page.get_by_role("alert")).to_contain_text("Someone has this id already")
    page.get_by_label("Id", exact=True).fill(new_subject_id)
    get_button(page, "Enrol").click()
    outcomes = ["Refused.*seen from the front", "Enrolled", "Refused.*JPEG or PNG"]
    expect(page.locator(".outcome")).to_have_text([re.compile(pattern) for pattern in outcomes])
    get_button(page, "Done").click()
    expect(get_column(page, "Id")).to_have_text([ANN, BOB, CAT, new_subject_id])
    added = http_server.client.get_subject(review_gallery, new_subject_id)
    assert (added.metadata, len(added.photos)) == ({"room": "12"}, 1)


def test_subject_dialog_edits_erases_and_escapes_markup(open_console, http_server, review_gallery):
    client, unedited_metadata = (
        http_server.client,
        {"badge": 2**60 + 1, "lines": "a\nb", UNSAFE_SUBJECT_ID: [UNSAFE_SUBJECT_ID]},
    )
    photos = [load_photo(ENROLLED[3], index) for index in (0, 1)]
    client.enroll(
        review_gallery, UNSAFE_SUBJECT_ID, photos, metadata={"floor": 1, **unedited_metadata}
    )
    page = open_console("people")
    expect(get_column(page, "Details").last).to_contain_text(UNSAFE_SUBJECT_ID)
    get_button(page, UNSAFE_SUBJECT_ID).click()
    expect(page.get_by_alt_text("Enrolled photo")).to_have_count(2)
    expect_image_loaded(page.get_by_alt_text("Enrolled photo").first)
    get_button(page.locator(".photos"), "Remove").first.click()
    get_button(page, "Remove photo").click()
    expect(page.get_by_alt_text("Enrolled photo")).to_have_count(1)

    year = date.today().year + 2
    page.get_by_label("Detail's value").first.fill("2")
    page.get_by_label("Expires").fill(f"{year}-06-15")
    page.get_by_label("At (optional)").fill("12:00")
    get_button(page, "Save").click()
    expect(get_column(page, "Expires").last).to_have_text(f"{year}-06-15 12:00:00")
    edited = client.get_subject(review_gallery, UNSAFE_SUBJECT_ID)
    assert (edited.metadata, len(edited.photos)) == ({"floor": 2, **unedited_metadata}, 1)

    get_button(page, UNSAFE_SUBJECT_ID).click()
    get_button(page, "Erase person").click()
    get_button(page, "Erase").click()
    expect(get_column(page, "Id")).to_have_text([ANN, BOB, CAT])
    assert client.get_gallery(review_gallery).subjects == 3


def test_flagged_page_deletes_flagged_photo(open_console, http_server, review_gallery):
    (stored,) = http_server.client.get_subject(review_gallery, BOB).photos
    with http_server.server.service.store.database.begin_write() as connection:
        flag = quality_flags.QualityFlag("NOT_A_FACE")
        quality_flags.set_quality_flags(connection, {stored.id: flag})
    page = open_console("flagged")
    expect(page.locator(".flagged h2")).to_contain_text([BOB])
    expect_image_loaded(page.get_by_alt_text("Enrolled photo"))
    get_button(page, "Remove").click()
    get_button(page, "Remove photo").click()
    expect(page.get_by_text("No photos are flagged")).to_be_visible()
    assert http_server.client.get_subject(review_gallery, BOB).photos == []


def test_try_page_applies_match_style_only_to_matches(open_console, http_server, review_gallery):
    page = open_console("try", http_server.create_key("match")[1])
    decisions, non_mated_photo = page.locator(".decision h2"), load_photo(NON_MATED[0])
    drop_images(page, crowd=np.hstack([load_photo(ANN), non_mated_photo]))
    expect(page.locator(".box")).to_have_count(2)
    expect(page.locator(".decision.match h2")).to_contain_text([f"Match: {ANN}"])
    expect(page.locator(".decision.unknown")).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(page.get_by_text("none of them a match")).to_be_visible()
    drop_images(page, probe=non_mated_photo, reference=load_photo(ANN))
    expect(decisions).to_have_text(["No match"])
    get_button(page, "Swap the two").click()
    expect(page.locator("figcaption bdi")).to_have_text(["reference", "probe"])
    drop_images(page, probe=load_photo(ANN, 1), reference=load_photo(ANN))
    expect(decisions).to_have_text(["Match"])
    drop_images(page, wall=BLANK_IMAGE)
    expect(page.get_by_text("Nobody was found")).to_be_visible()
    with page.expect_request("**/identify-all") as request_info:
        page.get_by_label("Kind of photo").select_option("thermal")
    assert request_info.value.response().ok

    page.get_by_label("Kind of photo").select_option("face")
    http_server.client.update_gallery(
        review_gallery, default_fpir=1e-300
    )  # below any calibrated FPIR
    drop_images(page, probe=load_photo(ANN))
    expect(decisions).to_have_text(["Undecided"])
    expect(page.locator(".match")).to_have_count(0)


def test_audit_page_filters_entries_and_reports_broken_chain(
    open_console, http_server, review_gallery, monkeypatch
):
    review = create_review(http_server.client, review_gallery, BOB, "yard")
    page = open_console("audit", http_server.create_key("audit")[1])
    expect(page.get_by_text("The chain is intact")).to_be_visible()
    page.get_by_label("Person's id").fill(BOB)
    page.get_by_label("Outcome").fill("match")
    expect(get_column(page, "Camera")).to_have_text(["yard"])
    page.get_by_label("Day").fill(str(review.time.astimezone().date()))
    page.get_by_label("Before").fill("00:00")
    expect(page.get_by_text("No entries")).to_be_visible()
    page.get_by_label("Before").fill("")
    get_column(page, "Entry").get_by_role("button").click()
    expect(page.get_by_role("dialog")).to_contain_text(
        http_server.client.get_subject(review_gallery, BOB).pseudonym
    )
    page.keyboard.press("Escape")

    broken_chain = ChainVerification(entries=6, head="", broken_at=7, archived=0)
    monkeypatch.setattr(http_server.server.service.store, "verify_audit", lambda: broken_chain)
    get_button(page, "Check the chain").click()
    expect(page.get_by_role("alert")).to_contain_text("entry 7 is missing or was altered")


def test_admin_pages_create_and_delete_galleries_and_keys(open_console, http_server):
    page = open_console("galleries")
    get_button(page, "New gallery").click()
    page.get_by_label("Name").fill("visitors")
    page.keyboard.press("Enter")
    row = get_row(page, "visitors")
    get_button(row, "Edit").click()
    page.get_by_label("Keep matches for review").select_option(label="1 day")
    get_button(page, "Save").click()
    expect(row).to_contain_text("1 day")
    assert http_server.client.get_gallery("visitors").review_seconds == 86400

    navigate_to_section(page, "Keys")
    get_button(page, "New key").click()
    page.get_by_label("Name").fill("night desk")
    page.get_by_role("checkbox", name=re.compile("^review")).check()
    page.get_by_role("checkbox", name="visitors").check()
    get_button(page, "Create").click()
    secret = page.get_by_label("Key", exact=True).input_value()
    session = http_server.request("GET", "/v1/session", secret).json()
    assert (session["roles"], session["galleries"]) == (["review"], ["visitors"])
    get_button(page, "Done").click()
    get_button(get_row(page, "night desk"), "Revoke").click()
    get_button(page, "Revoke key").click()
    expect(get_row(page, "night desk")).to_contain_text("Revoked")

    navigate_to_section(page, "Galleries")
    get_button(row, "Erase").click()
    page.get_by_label("Type its name").fill("visitor")
    get_button(page, "Erase gallery").click()
    expect(page.get_by_role("alert")).to_contain_text("not its name")
    page.get_by_label("Type its name").fill("visitors")
    get_button(page, "Erase gallery").click()
    expect(row).to_have_count(0)
    get_button(page, "Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_status_page_renders_and_retry_recovers_from_network_failure(
    open_console, http_server, review_gallery
):
    client = http_server.client
    for name, verdict in ((ANN, client.confirm_review), (BOB, client.reject_review)):
        verdict(review_gallery, create_review(client, review_gallery, name).id)
    page = open_console("status", http_server.create_key("admin", galleries=[review_gallery])[1])
    expect(page.locator(".tile strong")).to_have_text(["CPU", "0 of 16", "0 of 0", "50%"])
    expect(get_column(page, "Role")).to_contain_text(["Face encoder"])
    expect(get_column(page, "Basis")).to_contain_text(["own scores", "alibration: "])
    page.context.set_offline(True)
    page.get_by_role("link", name="People").click()
    expect(get_button(page, "Try again")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.context.set_offline(False)
    get_button(page, "Try again").click()
    expect(get_column(page, "Id")).to_have_count(3)


def test_sections_do_not_overflow_narrow_viewport(open_console, http_server, review_gallery):
    http_server.client.enroll(
        review_gallery, "W" * 256, load_photo(ENROLLED[3]), metadata={"k" * 200: "v" * 2000}
    )
    http_server.client.identify(review_gallery, load_photo(ENROLLED[3]), camera="c" * 200)
    page = open_console("status", viewport={"width": 390, "height": 800})
    expect(page.get_by_role("link")).to_have_count(10)
    for section in page.get_by_role("link").all_inner_texts():
        navigate_to_section(page, section)
        expect(page.get_by_role("progressbar")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, section


def test_tablet_shows_try_answer_with_tiff_preview_and_audit_outcome(open_console):
    page = open_console("try", viewport={"width": 768, "height": 1024})
    drop_images(page, ".tiff", probe=load_photo(ANN))
    expect_image_loaded(page.get_by_alt_text("Probe"))
    expect(page.locator(".box")).to_be_visible()
    expect(page.locator(".decision")).to_be_in_viewport(ratio=1)
    navigate_to_section(page, "Audit")
    expect(get_column(page, "Outcome").first).to_be_in_viewport(ratio=1)


def test_audit_trace_states_involvement_and_follows_pseudonym_to_erasure(
    open_console, http_server, review_gallery
):
    client = http_server.client
    create_review(client, review_gallery, ANN)
    pseudonym = client.get_subject(review_gallery, BOB).pseudonym
    page = open_console("audit")
    page.get_by_label("Person's id").fill(BOB.swapcase())
    page.get_by_label("Action").fill("identify")
    expect(get_column(page, "This person")).to_have_text(["Was a candidate, not the match"])
    expect(get_column(page, "Outcome")).to_have_text(["someone else matched"])
    client.delete_subject(review_gallery, BOB)
    get_column(page, "Entry").get_by_role("button").click()
    get_button(page, pseudonym).click()
    expect(get_column(page, "This person").first).to_have_text("Was erased")

    client.delete_gallery(review_gallery)
    client.create_gallery(review_gallery)
    page.reload()
    options = page.get_by_role("option").filter(has_text=review_gallery)
    for label, first_action in (
        (options.filter(has_text="(erased"), "DeleteGallery"),
        (options.last, "CreateGallery"),
    ):
        page.get_by_label("In gallery").select_option(label=label.text_content())
        page.get_by_label("Action").fill("gallery")
        expect(get_column(page, "Gallery")).to_have_count(3 if "Delete" in first_action else 1)
        expect(get_column(page, "Action").first).to_contain_text(first_action)


def test_sightings_are_listed_and_exported_and_recordings_are_marked(
    open_console, http_server, review_gallery
):
    client = http_server.client
    client.update_gallery(review_gallery, sighting_seconds=3600)
    client.reject_review(review_gallery, create_review(client, review_gallery, ANN).id)
    span = SightingSpan(65, 70, recording=True)
    store_matches(http_server, review_gallery, BOB, span=span, modality="body")
    page = open_console(
        "sightings", http_server.create_key("review", galleries=[review_gallery])[1]
    )
    expect(get_row(page, "Rejected").locator("strong")).to_have_text(ANN)
    expect(get_row(page, BOB)).to_contain_text(re.compile("0:01:05.*0:01:10.*From a recording"))
    page.get_by_label("Person").fill(BOB.upper())
    expect(get_column(page, "Person")).to_have_text([BOB])
    with page.expect_download() as download_info:
        get_button(page, "Export CSV").click()
    lines = download_info.value.path().read_text("utf-8-sig").splitlines()
    assert [line.partition(",")[0] for line in lines] == ["subject_id", BOB]
    navigate_to_section(page, "Review")
    expect(page.locator(".comparison header")).to_contain_text("From a recording")
    expect(page.locator(".chance")).to_contain_text("mostly means the same clothes")


def test_status_page_shows_camera_health_and_removes_dead_camera(
    open_console, http_server, review_gallery, monkeypatch
):
    monkeypatch.setattr(cameras, "REPORT_TIMEOUT_SECONDS", 3600)
    for camera, state in (("gate", "dark"), ("yard", "down")):
        report_camera(http_server, review_gallery, camera, state)
    page = open_console("status", http_server.create_key("admin", galleries=[review_gallery])[1])
    expect(get_column(page, "Health")).to_have_text(["Too dark or covered", "Down"])
    get_button(get_row(page, "yard"), "Remove").click()
    get_button(page, "Remove camera").click()
    expect(get_column(page, "Camera")).to_have_text(["gate"])
