"""A stalled replica must not block others, and ten must fit the default connection limit."""

import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psycopg
import pytest

from benchmarks.postgres import find_free_port
from standoff_server import settings
from standoff_server.errors import SetupError
from standoff_server.settings import Settings
from standoff_server.store.audit import PendingAuditEntry
from standoff_server.store.db import database, engine
from standoff_server.store.repositories import galleries
from standoff_server.store.store import Store
from tests.support import ENROLLED, load_photo, make_unit_vectors, run_server, wait_until

LOCK_AUDIT_COUNTER = "UPDATE counters SET value = value + 1 WHERE name = 'audit'"


@pytest.fixture
def store(postgres_cluster, tmp_path, monkeypatch):
    for module in (engine, database):
        monkeypatch.setattr(module, "STALL_TIMEOUT_SECONDS", 1)
    with closing(
        Store(
            Settings(data=tmp_path, database_url=postgres_cluster.create_database()), serving=True
        )
    ) as open_store:
        yield open_store


def test_replica_stalled_in_transaction_loses_audit_lock(store):
    with closing(store.database.lookups.open_connection()) as stalled_connection:
        stalled_connection.execute(f"BEGIN; {engine.format_transaction_timeouts()}")
        stalled_connection.execute(LOCK_AUDIT_COUNTER)
        store.audit.append_entry(PendingAuditEntry("Identify", key="k")).result()
        with pytest.raises(psycopg.Error):
            stalled_connection.execute("COMMIT")
    assert (store.verify_audit().entries, store.verify_audit().broken_at) == (1, 0)


def test_replica_stalled_in_pipeline_mode_loses_audit_lock(store):
    with closing(store.database.lookups.open_connection()) as stalled_connection:
        stalled_connection.pgconn.enter_pipeline_mode()
        stalled_connection.pgconn.send_query_params(LOCK_AUDIT_COUNTER.encode(), None)
        stalled_connection.pgconn.send_flush_request()
        assert stalled_connection.pgconn.get_result().command_tuples == 1
        store.audit.append_entry(PendingAuditEntry("Identify", key="k")).result()
    assert (store.verify_audit().entries, store.verify_audit().broken_at) == (1, 0)


def test_ten_busy_replicas_fit_default_connection_limit(
    pipeline, postgres_cluster, tmp_path, monkeypatch
):
    url = postgres_cluster.create_database()
    with run_server(pipeline, tmp_path, database_url=url, queue=64) as server:
        server.client.create_gallery("g")
        key = server.client.create_key("busy", ["admin"])

        def send_requests(index):
            with server.connect(key) as client:
                client.import_templates("g", [str(index)], make_unit_vectors(1, index))
                client.identify("g", load_photo(ENROLLED[0]))
                client.list_subjects("g")
                client.query_audit(gallery="g")
                client.delete_subject("g", str(index))

        with ThreadPoolExecutor(12) as pool:
            list(pool.map(send_requests, range(12)))
        with psycopg.connect(url) as connection:
            condition = (
                f"application_name = '{engine.APPLICATION_NAME}' AND datname = current_database()"
            )
            (connection_count,) = connection.execute(
                f"SELECT count(*) FROM pg_stat_activity WHERE {condition}"
            ).fetchone()
    monkeypatch.setattr(settings, "get_core_count", lambda: 64)
    api_process_connections = connection_count - server.settings.worker_count
    assert api_process_connections > 0
    assert 10 * (api_process_connections + Settings(database_url=url).worker_count) <= 90


@pytest.mark.parametrize(
    "url",
    [
        "mysql://u:secret@127.0.0.1/d",
        "postgresql://u:p@ss:secret@127.0.0.1:x/d",
        "postgresql://u:secret/x@127.0.0.1/d",
    ],
)
def test_malformed_url_error_omits_password(tmp_path, url):
    with pytest.raises(SetupError, match="database URL must") as exception_info:
        Store(Settings(data=tmp_path, database_url=url), serving=True)
    assert "secret" not in str(exception_info.value)


def test_multi_host_url_skips_unavailable_host(postgres_cluster, tmp_path):
    url = postgres_cluster.create_database().replace("@", f"@127.0.0.1:{find_free_port()},")
    with closing(Store(Settings(data=tmp_path, database_url=url), serving=True)) as store:
        store.audit.append_entry(PendingAuditEntry("Identify", key="k")).result()
        assert store.verify_audit().entries == 1


@pytest.fixture
def pooled_url(postgres_cluster):
    """Yield the URL of a PgBouncer in transaction mode that keeps no session setting."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program and not os.environ.get("REQUIRE_POSTGRES"):
        pytest.skip("PgBouncer is not installed")
    target = psycopg.conninfo.conninfo_to_dict(postgres_cluster.create_database())
    port = find_free_port()
    url = f"postgresql://standoff@127.0.0.1:{port}/pooled"

    def is_listening():
        with suppress(psycopg.OperationalError), psycopg.connect(url):
            return True

    with tempfile.NamedTemporaryFile("w", suffix=".ini") as config:
        Path(config.name).chmod(0o644)
        config.write(
            f"[databases]\npooled = {psycopg.conninfo.make_conninfo(**target)}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\n"
            "server_reset_query = RESET ALL\nserver_reset_query_always = 1\n"
        )
        config.flush()
        user_flags = ["-u", "nobody"] if os.geteuid() == 0 else []  # It refuses to run as root.
        with subprocess.Popen([program, "-q", *user_flags, config.name]) as process:
            try:
                wait_until(is_listening)
                yield url
            finally:
                process.kill()


def test_timeouts_apply_behind_transaction_pooler(pooled_url, tmp_path):
    timeouts = (
        "current_setting('idle_in_transaction_session_timeout') || ' ' || "
        "current_setting('lock_timeout')"
    )
    with closing(Store(Settings(data=tmp_path, database_url=pooled_url), serving=True)) as store:
        with store.database.begin_write() as connection:
            assert connection.exec_driver_sql(f"SELECT {timeouts}").scalar() == "5s 30s"
            connection.exec_driver_sql(f"ALTER TABLE audit ADD timeouts TEXT DEFAULT {timeouts}")
        for _ in range(12):  # enough for the driver to prepare its statements
            store.audit.append_entry(PendingAuditEntry("Identify", key="k")).result()
            assert galleries.find_gallery(store.database.lookups, "g") is None
        with store.database.begin_read() as connection:
            rows = connection.exec_driver_sql("SELECT timeouts FROM audit")
            assert rows.scalars().all() == ["5s 10s"] * 12
