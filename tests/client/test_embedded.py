"""`standoff.embedded()`, `--local`, and the command line's shared parsing and formatting."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

import standoff
from benchmarks.common import list_child_pids
from standoff.cli.common import format_duration, format_printable
from standoff.cli.main import main
from tests.support import MODELS_DIRECTORY, PHOTO_PATHS, wait_until


@pytest.fixture
def temporary_root(monkeypatch):
    """An empty TMPDIR. pytest's own paths can exceed the length limit of a Unix socket's."""
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setenv("TMPDIR", directory)
        monkeypatch.setenv("STANDOFF_MODELS", str(MODELS_DIRECTORY))
        yield Path(directory)


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_data_directory_persists_and_server_is_private(
    temporary_root, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("STANDOFF_DATABASE_URL", "postgresql://127.0.0.1:1/another")
    with standoff.embedded(tmp_path / "data", workers=1) as client:
        client.create_gallery("staff", review_seconds=86_400)
        client.enroll("staff", "s1", PHOTO_PATHS["s1"][0])
        (socket_path,) = temporary_root.glob("*/grpc")
        assert socket_path.parent.stat().st_mode & 0o077 == 0
        with (
            standoff.Client(f"unix:{socket_path}", "guess", tls=False) as other_client,
            pytest.raises(standoff.UnauthenticatedError),
        ):
            other_client.list_galleries()
        with pytest.raises(standoff.FailedPreconditionError, match="another Standoff server"):
            standoff.embedded(tmp_path / "data")
    assert not list(temporary_root.iterdir())
    arguments = ["identify", str(PHOTO_PATHS["s1"][1]), "--gallery", "staff", "--json"]
    assert main([*arguments, "--local", str(tmp_path / "data")]) == 0
    assert '"s1"' in capsys.readouterr().out


def test_local_verify_leaves_no_process_or_file(temporary_root, capsys):
    children_before = set(list_child_pids(os.getpid()))
    assert (
        main(["verify", str(PHOTO_PATHS["s1"][0]), str(PHOTO_PATHS["s1"][1]), "--local", "--json"])
        == 0
    )
    assert json.loads(capsys.readouterr().out)["is_match"]
    assert set(list_child_pids(os.getpid())) <= children_before
    assert not list(temporary_root.iterdir())


def test_server_and_temporary_data_end_when_owner_is_killed(temporary_root):
    program = "import standoff; client = standoff.embedded(workers=1); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        (server_pid,) = list_child_pids(owner.pid)
        pids = [server_pid, *list_child_pids(server_pid)]
        assert list(temporary_root.iterdir())
        owner.kill()
    wait_until(lambda: not any(map(is_running, pids)))
    assert not list(temporary_root.iterdir())


def test_local_rejects_file_as_data_directory(capsys):
    with pytest.raises(SystemExit):
        main(["verify", "--local", __file__, "b.jpg", "c.jpg"])
    assert "put --local after the files" in capsys.readouterr().err


def test_unreachable_server_error_names_both_alternatives(capsys):
    assert main(["info", "--server", "127.0.0.1:1", "--timeout", "0.5"]) == 1
    error_text = capsys.readouterr().err
    assert "--local" in error_text and "standoff.embedded()" in error_text


@pytest.mark.parametrize(
    "arguments",
    [
        ["identify", "a.jpg", "--gallery", "staff", "--gallery", "banned"],
        ["verify", "a.jpg", "b.jpg", "--timeout", "1", "--timeout", "2"],
        ["serve", "--data", "a", "--data", "b"],
    ],
)
def test_repeated_single_valued_flag_is_rejected(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert f"{arguments[-2]}: takes one value" in capsys.readouterr().err


def test_version_flag_prints_installed_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"standoff {version('standoff')}\n"


def test_durations_and_large_numbers_have_no_exponent():
    durations = map(format_duration, (86_400.0, 93_600, 90.5, 0))
    assert list(durations) == ["1d", "1d 2h", "1m 30.5s", "0s"]
    assert format_printable(86_400.0) == "86400"
