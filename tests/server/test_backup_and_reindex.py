import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from standoff import FailedPreconditionError, UnauthenticatedError
from standoff_models.packs.registry import ModelRegistry
from standoff_models.pipeline import Pipeline
from standoff_server.errors import SetupError
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.matches import MatchDetails, NewMatch
from tests.support import (
    ENROLLED,
    MODELS_DIRECTORY,
    assert_raises_reason,
    build_storage_flags,
    format_storage_flags,
    load_photo,
    make_unit_vectors,
    read_all_files,
    run_server,
    write_pooling_pack,
)

KEPT_ID, ERASED_ID, LATE_ID = ENROLLED[:3]


def test_restore_replays_erasures_made_after_backup(
    empty_server, pipeline, run_cli, tmp_path, create_database
):
    client, backup_path, target_database = (
        empty_server.client,
        tmp_path / "backup",
        create_database(),
    )
    deleted_photo, _ = client.enroll(
        "g", KEPT_ID, [load_photo(KEPT_ID), load_photo(KEPT_ID, 1)], metadata={"a": 1}
    ).photos
    client.enroll("g", "erased-since", load_photo(ERASED_ID))
    client.create_gallery("closed")
    key = client.create_key("leaked", ["match"])
    assert run_cli("backup", backup_path, *build_storage_flags(empty_server))[0] == 0
    client.delete_subject("g", "erased-since")
    client.delete_photo("g", KEPT_ID, deleted_photo.photo_id)
    client.delete_gallery("closed")
    client.revoke_key("leaked")

    restore_arguments = [
        "restore",
        backup_path,
        *format_storage_flags(tmp_path / "new", target_database.get("database_url")),
    ]
    assert "erasure log" in run_cli(*restore_arguments)[2]
    assert run_cli(*restore_arguments, "--erasures", empty_server.settings.erasure_log_path)[0] == 0
    assert "already in use" in run_cli(*restore_arguments)[2]
    assert b"erased-since" not in read_all_files(tmp_path / "new")
    with run_server(pipeline, tmp_path / "new", **target_database) as server:
        assert server.client.list_subjects("g") == client.list_subjects("g")
        assert server.client.list_galleries() == client.list_galleries()
        assert server.client.identify("g", load_photo(KEPT_ID, 2)).match.subject_id == KEPT_ID
        assert (
            server.client.enroll("g", LATE_ID, load_photo(LATE_ID)).photos[0].status == "enrolled"
        )
        assert server.client.verify_audit().intact
        with server.connect(key) as revoked_client, assert_raises_reason(UnauthenticatedError):
            revoked_client.info()


@pytest.mark.parametrize("content", [b"", b"not a database" * 100])
def test_restore_rejects_non_backup_file(run_cli, tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    (tmp_path / "log").touch()
    status, _, stderr = run_cli("restore", "file", "--data", "new", "--erasures", "log")
    assert status == 1
    assert "not a " in stderr


def test_restore_rejects_truncated_backup(empty_server, run_cli, tmp_path):
    empty_server.client.import_templates(
        "g", [str(index) for index in range(500)], make_unit_vectors(500)
    )
    run_cli("backup", "backup", *build_storage_flags(empty_server))
    os.truncate(tmp_path / "backup", (tmp_path / "backup").stat().st_size // 2)
    status, _, stderr = run_cli("restore", "backup", "--data", "new", "--erasures", os.devnull)
    assert status == 1
    assert "malformed" in stderr


def test_backup_excludes_reviews_and_has_mode_0600(empty_server, run_cli, tmp_path):
    store = empty_server.service.store
    with store.database.begin_write() as connection:
        gallery = replace(galleries.get_gallery(connection, "g"), review_seconds=60)
        subject = store.subjects.create_subject(connection, gallery, "a", "")
        match = NewMatch(subject.id, b"a probe's crop", MatchDetails("", note="a reviewer's note"))
        assert all(store.matches.add_matches(connection, gallery, [match]))
    assert run_cli("backup", "backup", *build_storage_flags(empty_server))[0] == 0
    backup_bytes = (tmp_path / "backup").read_bytes()
    assert b"a probe's crop" not in backup_bytes
    assert b"a reviewer's note" not in backup_bytes
    assert (tmp_path / "backup").stat().st_mode & 0o777 == 0o600


KILLED_COMMAND_SCRIPT = """
import os, signal, sys
from standoff.cli.main import main
from standoff_server.store.backup import copying

copying.copy_audit_tables = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


def test_killed_backup_or_restore_leaves_no_temporary_file_or_servable_data(
    empty_server, pipeline, run_cli, tmp_path, create_database
):
    def run_until_killed(*arguments):
        process = subprocess.run(
            [sys.executable, "-c", KILLED_COMMAND_SCRIPT, *arguments], check=False
        )
        return process.returncode == -signal.SIGKILL

    empty_server.client.import_templates("g", ["a-subjects-name"], make_unit_vectors(1))
    (backup_directory := tmp_path / "backups").mkdir()
    assert run_until_killed(
        "backup", backup_directory / "monday", *build_storage_flags(empty_server)
    )
    assert not list(backup_directory.iterdir())

    run_cli("backup", backup_directory / "monday", *build_storage_flags(empty_server))
    restore_directory, target_database = tmp_path / "new", create_database()
    restore_arguments = [
        "restore",
        backup_directory / "monday",
        "--erasures",
        empty_server.settings.erasure_log_path,
    ]
    restore_arguments += format_storage_flags(
        restore_directory, target_database.get("database_url")
    )
    assert run_until_killed(*restore_arguments)
    assert b"a-subjects-name" not in read_all_files(restore_directory)
    with (
        assert_raises_reason(SetupError, match="did not finish"),
        run_server(pipeline, restore_directory, **target_database),
    ):
        pass
    assert run_cli(*restore_arguments)[0] == 0
    with run_server(pipeline, restore_directory, **target_database) as server:
        assert server.client.get_gallery("g").subjects == 1


def test_startup_removes_format_1_temporary_files(pipeline, tmp_path):
    (tmp_path / "tmpa1b2c3d4").mkdir()
    (tmp_path / "tmpa1b2c3d4" / "copy").write_text("a-subjects-name")
    with run_server(pipeline, tmp_path):
        assert b"a-subjects-name" not in read_all_files(tmp_path)


def test_reindex_migrates_gallery_while_serving(pipeline, run_cli, tmp_path, create_database):
    pack = write_pooling_pack(tmp_path / "pack", "face_encoder", 112, 112)
    database = create_database()
    new_pipeline = Pipeline(ModelRegistry([pack], MODELS_DIRECTORY), pipeline.runtime)
    data_directory = tmp_path / "data"
    with run_server(pipeline, data_directory, **database) as old_server:
        old_server.client.create_gallery("g")
        old_server.client.enroll("g", KEPT_ID, load_photo(KEPT_ID))
        old_server.client.import_templates("g", ["imported"], make_unit_vectors(1))
    with (
        run_server(new_pipeline, data_directory, **database) as new_server,
        assert_raises_reason(FailedPreconditionError, "SPACE_MISMATCH", "sface.*cells"),
    ):
        new_server.client.identify("g", load_photo(KEPT_ID))

    with run_server(pipeline, data_directory, **database) as old_server:
        status, stdout, stderr = run_cli(
            "reindex", "--pack", pack, *build_storage_flags(old_server)
        )
        assert (status, "--force" in stderr) == (1, True)
        assert "g: no face photo would match" in stdout
        assert "The face_adapter does not fit" in stdout
        assert len(old_server.client.get_gallery("g").spaces) == 1
        stdout = run_cli("reindex", "--force", "--pack", pack, *build_storage_flags(old_server))[1]
        assert "encoded 1 photos" in stdout
        assert "re-enrolment, having an imported template: imported" in stdout
        assert (
            "encoded 0 photos"
            in run_cli("reindex", "--pack", pack, *build_storage_flags(old_server))[1]
        )
        assert old_server.client.identify("g", load_photo(KEPT_ID, 1)).match.subject_id == KEPT_ID
        old_server.client.enroll("g", LATE_ID, load_photo(LATE_ID))
    with run_server(new_pipeline, data_directory, **database) as new_server:
        for subject_id in (KEPT_ID, LATE_ID):
            result = new_server.client.identify("g", load_photo(subject_id))
            assert (result.candidates[0].subject_id, result.decision) == (subject_id, "undecided")
    # Rollback needs only a restart.
    with run_server(pipeline, data_directory, **database) as old_server:
        assert old_server.client.identify("g", load_photo(LATE_ID, 1)).match.subject_id == LATE_ID
