"""A SQLite with the WAL reset bug gets no second writing process."""

import sqlite3
from contextlib import closing

import pytest

from standoff_server.errors import SetupError
from standoff_server.settings import Settings
from standoff_server.store.backup.create import create_backup
from standoff_server.store.store import Store

AFFECTED, FIXED = (3, 51, 2), (3, 51, 3)


@pytest.fixture
def open_store(tmp_path, monkeypatch):
    def open_with_version(version, *, serving):
        monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
        return closing(Store(Settings(data=tmp_path / "data"), serving=serving))

    return open_with_version


@pytest.mark.parametrize(
    ("server_version", "tool_version"), [(AFFECTED, AFFECTED), (AFFECTED, FIXED), (FIXED, AFFECTED)]
)
def test_tool_writes_only_while_server_is_stopped(
    open_store, tmp_path, server_version, tool_version
):
    with open_store(server_version, serving=True):
        with pytest.raises(SetupError, match="can then lose a commit"):
            open_store(tool_version, serving=False)
        create_backup(Settings(data=tmp_path / "data"), tmp_path / "backup")
    with open_store(tool_version, serving=False), pytest.raises(SetupError, match="another"):
        open_store(server_version, serving=True)


def test_fixed_versions_write_concurrently_after_upgrade(open_store):
    with open_store(AFFECTED, serving=True):
        pass
    with open_store(FIXED, serving=True):
        with pytest.raises(SetupError):
            open_store(AFFECTED, serving=False)
        with open_store(FIXED, serving=False) as tool:
            assert tool.verify_audit().broken_at == 0
