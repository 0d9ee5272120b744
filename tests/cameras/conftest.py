import pytest

from tests.cameras.fakes import WEBHOOK_SECRET


@pytest.fixture(autouse=True)
def watcher_environment(monkeypatch, tmp_path):
    """Give each test its own default state directory, and a known webhook secret."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state-home"))
    monkeypatch.setenv("STANDOFF_WEBHOOK_SECRET", WEBHOOK_SECRET)
