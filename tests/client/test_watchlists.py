"""`standoff enroll` against a server: stored data, output, and safeguards against erasure."""

import csv
import io
import json
import shutil
from datetime import datetime
from pathlib import Path

import cv2
import numpy as np
import pytest

from standoff.watchlist.loader import WatchlistLoader
from standoff.watchlist.rows import WatchlistOptions
from standoff.watchlist.sources import read_watchlist
from tests.support import ENROLLED, PHOTO_PATHS, load_photo

WATCHLIST_IDS = ["001", "002", "003", "004", "123456789012"]


@pytest.fixture
def people_directory(run_cli):
    """Create people/<id>/0.pgm and more/<id>.pgm in the CLI's working directory."""
    Path("more").mkdir()
    for subject_id, source_id in zip(WATCHLIST_IDS, ENROLLED, strict=False):
        Path("people", subject_id).mkdir(parents=True)
        shutil.copy(PHOTO_PATHS[source_id][0], f"people/{subject_id}/0.pgm")
        shutil.copy(PHOTO_PATHS[source_id][1], f"more/{subject_id}.pgm")
    return Path("people")


@pytest.fixture
def run_enroll(run_cli, gallery, people_directory):
    """Return a function that runs `enroll` and returns its JSON plus `status` and `stderr`."""

    def run_command(*arguments):
        status, stdout, stderr = run_cli("enroll", *arguments, "--gallery", gallery, "--json")
        return {**json.loads(stdout or "{}"), "status": status, "stderr": stderr}

    return run_command


@pytest.fixture
def get_photo_counts(client, gallery):
    return lambda: {s.subject_id: len(s.photos) for s in client.list_subjects(gallery)}


def write_csv(*lines):
    Path("list.csv").write_text("\n".join(lines))
    return "list.csv"


def format_row(subject_id):
    return f"{subject_id},people/{subject_id}/0.pgm"


def test_invalid_rows_are_reported_and_clean_run_deletes_report(run_enroll, get_photo_counts):
    valid_photo = "more/001.pgm"
    rows = (
        "id,image",
        "=1+1,missing.jpg",
        f",{valid_photo}",
        "b,list.csv",
        f"1.2E+11,{valid_photo}",
    )
    assert run_enroll(write_csv(*rows, f"ok,{valid_photo}"))["refused"] == 4
    report = list(csv.DictReader(Path("standoff-refused.csv").read_text("utf-8-sig").splitlines()))
    assert [row["where"] for row in report] == [
        f"line {line_number}" for line_number in (2, 3, 4, 5)
    ]
    assert report[0]["id"] == "'=1+1"
    assert get_photo_counts() == {"ok": 1}
    assert (
        "standoff-refused.csv was removed"
        in run_enroll(write_csv(rows[0], f"ok,{valid_photo}"))["stderr"]
    )
    assert not Path("standoff-refused.csv").exists()
    run_enroll("list.csv", "--refused", valid_photo)
    assert Path(valid_photo).exists()


def test_enroll_is_idempotent_across_dry_run_interruption_and_zip(
    run_enroll, client, gallery, get_photo_counts
):
    assert run_enroll("people", "--dry-run")["enrolled"] == 5
    assert get_photo_counts() == {}
    list(
        WatchlistLoader(client, gallery).load_rows(
            read_watchlist(Path("people"), WatchlistOptions()).rows[:3]
        )
    )
    resumed = run_enroll("people")
    assert (resumed["enrolled"], resumed["duplicate"]) == (2, 3)
    assert run_enroll(shutil.make_archive("people", "zip", ".", "people"))["duplicate"] == 5
    assert run_enroll(shutil.make_archive("more", "zip", ".", "more"))["enrolled"] == 5
    assert get_photo_counts() == dict.fromkeys(WATCHLIST_IDS, 2)


def test_enroll_updates_only_metadata_columns_present_in_file(run_enroll, client, gallery):
    client.enroll(gallery, "001", "people/001/0.pgm", metadata={"floor": 3, "team": "A", "x": "y"})
    run_enroll(
        write_csv("id,image,Team,x,desk", f"{format_row('001')},Night,,", "001,more/001.pgm,,,7")
    )
    assert client.get_subject(gallery, "001").metadata == {"floor": 3, "team": "Night", "desk": "7"}
    run_enroll(write_csv("id,image,floor,team,desk", "001,missing.jpg,,,"))
    assert client.get_subject(gallery, "001").metadata == {}


def test_expiry_column_sets_clears_and_enforces_expiry(
    run_enroll, client, gallery, get_photo_counts
):
    header = "id,photo,expires,photo 2"
    run_enroll(
        write_csv(
            header,
            f"{format_row('001')},2090-01-02,more/001.pgm",
            f"{format_row('002')},2090-01-02",
        )
    )
    assert get_photo_counts() == {"001": 2, "002": 1}
    expiry = datetime(2090, 1, 2, 23, 59, 59).astimezone()
    assert client.get_subject(gallery, "001").expires_at == expiry
    expired_rows = (f"{format_row(subject_id)},2020-01-01" for subject_id in ("002", "003"))
    source = write_csv(
        header,
        format_row("001"),
        *expired_rows,
        f"{format_row('004')},01/02/2090",
        "004,more/004.pgm",
    )
    assert (run_enroll(source, "--dry-run")["expired"], get_photo_counts()) == (
        2,
        {"001": 2, "002": 1},
    )
    assert "--date-order" in run_enroll(source)["notes"][2]["reason"]
    assert get_photo_counts() == {"001": 2}
    assert client.get_subject(gallery, "001").expires_at is None


def test_box_selects_one_of_two_faces_and_persists_after_sync(run_enroll, get_photo_counts):
    cv2.imwrite("two.png", np.hstack([load_photo(ENROLLED[0]), load_photo(ENROLLED[1])]))
    assert run_enroll(write_csv("id,image", "a,two.png"))["refused"] == 1
    assert run_enroll(write_csv("id,image,box", "a,two.png,222 35 96 120"))["enrolled"] == 1
    assert (run_enroll("list.csv", "--sync", "--yes")["removed"], get_photo_counts()) == (
        0,
        {"a": 1},
    )


def test_misfiled_photo_is_enrolled_only_with_insist(run_enroll, get_photo_counts):
    run_enroll("people")
    source = write_csv("id,image", "001,more/002.pgm")
    assert "--insist" in run_enroll(source)["notes"][0]["reason"]
    assert get_photo_counts()["001"] == 1
    assert run_enroll(source, "--insist")["enrolled"] == 1


def test_enroll_reports_unlisted_photos_and_new_gallery(
    run_enroll, run_cli, client, get_photo_counts
):
    run_enroll("people")
    shutil.copy("more/001.pgm", "people/001/0.pgm")
    result = run_enroll("people")
    assert result["with_unlisted_photos"] == ["001"]
    assert "--sync" in result["stderr"]
    assert (run_enroll("people", "--sync", "--yes")["removed"], get_photo_counts()["001"]) == (1, 1)
    stderr = run_cli("enroll", write_csv("id,image", format_row("001")), "--gallery", "staf")[2]
    client.delete_gallery("staf")
    assert "Created the new gallery staf" in stderr
    assert "staff" in stderr


def test_sync_previews_removals_and_keeps_subjects_with_unreadable_photos(
    run_enroll, get_photo_counts
):
    run_enroll("people")
    shutil.rmtree("people/001")
    Path("people/002/0.pgm").write_bytes(b"damaged")
    preview = run_enroll("people", "--sync")
    assert (preview["stale"], preview["removed"], len(get_photo_counts())) == (1, 0, 5)
    assert run_enroll("people", "--sync", "--yes")["removed"] == 1
    assert get_photo_counts() == dict.fromkeys(WATCHLIST_IDS[1:], 1)


def add_dangling_symlink(link, target):
    shutil.rmtree("people/001")
    Path(link).parent.mkdir(exist_ok=True)
    Path(link).symlink_to(target)
    return "people"


def empty_subject_directory():
    Path("people/001/0.pgm").unlink()
    return "people"


def copy_into_parent_with_sibling():
    shutil.copytree("people", "parent/people")
    shutil.copytree("people/001", "parent/old/001")
    return "parent"


OTHER_ROWS = [format_row(subject_id) for subject_id in WATCHLIST_IDS[1:]]
MALFORMED_SOURCES = {
    "unclosed quote": lambda: write_csv("id,image,team", f'{format_row("001")},"Day', *OTHER_ROWS),
    "unclosed quote in an id": lambda: write_csv("id,image", f'"{format_row("001")}', *OTHER_ROWS),
    "rounded id": lambda: write_csv(
        "id,image", format_row("001"), *OTHER_ROWS[:-1], "1.23457E+11,new.jpg"
    ),
    "lost zeros": lambda: write_csv("id,image", "1,people/001/0.pgm", *OTHER_ROWS),
    "lost zeros and file": lambda: write_csv("id,image", "1,missing.jpg", *OTHER_ROWS),
    "lost zeros, new photo": lambda: write_csv("id,image", "1,more/001.pgm", *OTHER_ROWS),
    "no id": lambda: write_csv("id,image", ",people/001/0.pgm", *OTHER_ROWS),
    "shifted cells": lambda: write_csv(
        "name,id,image", f"Doe, J,{format_row('001')}", *(f"x,{row}" for row in OTHER_ROWS)
    ),
    "row above the header": lambda: write_csv(format_row("001"), "id,image", *OTHER_ROWS),
    "every row refused": lambda: write_csv("id,image", "x,missing.jpg"),
    "dangling directory": lambda: add_dangling_symlink("people/001", "/nowhere"),
    "dangling photo": lambda: add_dangling_symlink("people/001/0.pgm", "/nowhere"),
    "empty directory": empty_subject_directory,
    "parent directory": lambda: shutil.copytree("people", "parent/people").rpartition("/")[0],
    "parent directory with sibling": copy_into_parent_with_sibling,
}


@pytest.mark.parametrize("case", MALFORMED_SOURCES)
def test_sync_from_malformed_source_erases_no_subject(run_enroll, get_photo_counts, case):
    run_enroll("people")
    result = run_enroll(MALFORMED_SOURCES[case](), "--sync", "--yes", "--erase-up-to", 5)
    assert get_photo_counts().items() >= dict.fromkeys(WATCHLIST_IDS, 1).items()
    assert "people" not in get_photo_counts()
    assert result["status"] == 1 or result["notes"] or result["kept"]


def test_erasing_over_20_percent_requires_explicit_count(run_enroll, get_photo_counts, monkeypatch):
    run_enroll("people")
    source = write_csv("id,image", *OTHER_ROWS[1:])
    for flags in ([], ["--erase-up-to", 1]):
        result = run_enroll(source, "--sync", "--yes", *flags)
        assert (result["status"], len(get_photo_counts())) == (1, 5)
        assert "--erase-up-to 2" in result["stderr"]
    assert run_enroll(source, "--sync", "--yes", "--erase-up-to", 2)["removed"] == 2
    monkeypatch.setattr("standoff.cli.common.is_interactive", lambda: True)
    monkeypatch.setattr("sys.stdin", io.StringIO("yes\n1\n"))
    source = write_csv("id,image", *OTHER_ROWS[2:])
    assert [run_enroll(source, "--sync")["removed"] for _ in range(2)] == [0, 1]
