"""Several servers on one PostgreSQL database."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psycopg

from benchmarks import postgres
from benchmarks.soak.ledger import ChangeLedger
from benchmarks.soak.servers import API_KEY, list_server_pids
from standoff import Client, StandoffError

_MAX_LOCK_WAIT = 15  # seconds, for a lock that a paused replica holds
_CLIENT_CONNECTION_LIMIT = 97  # of PostgreSQL's default 100; the rest are kept for superusers
_SESSIONS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
_STUCK = f"""SELECT count(*) {_SESSIONS} AND state = 'idle in transaction'
    AND backend_xid IS NOT NULL AND state_change < now() - interval '0.15 s'"""


class ReplicaGroup:
    def __init__(self, context, stack, count):
        self.cluster = stack.enter_context(postgres.start_cluster())
        self.url = self.cluster.create_database()
        started = [
            stack.enter_context(
                context.start_server(str(index), "--database-url", self.url, timeout=30)
            )
            for index in range(count)
        ]
        self.servers, self.clients = zip(*started, strict=True)
        self.logs = [context.directory / str(index) / "erasures.log" for index in range(count)]
        self.clients[0].create_gallery("g")


@contextmanager
def _run_background_load(actions):
    """Repeat each (action, client) pair in its own thread. Yield the list of failure reasons."""
    failures, stop = [], threading.Event()

    def repeat_action(action, client):
        while not stop.is_set():
            try:
                action(client)
            except StandoffError as error:
                failures.append(error.reason)

    with ThreadPoolExecutor(len(actions)) as pool:
        running = [pool.submit(repeat_action, *pair) for pair in actions]
        try:
            yield failures
        finally:
            stop.set()
    for future in running:
        future.result()


def run_failover(context, seconds):
    ledger = ChangeLedger(context.workload)
    with ExitStack() as stack:
        group = ReplicaGroup(context, stack, 3)
        client = stack.enter_context(Client([server.address for server in group.servers], API_KEY))
        with _run_background_load(
            [(ledger.apply_random_change, client), (ledger.verify_search, client)] * 3
        ) as failures:
            time.sleep(seconds)
            group.servers[0].process.kill()
            time.sleep(seconds)
            assert not failures, f"the SDK did not fail over: {failures}"
            group.cluster.crash()
            time.sleep(3)
            group.cluster.start()
            before = len(ledger.deleted)
            time.sleep(3 + seconds)
        assert len(ledger.deleted) > before, "the replicas did not recover"
        with context.start_server("0", "--database-url", group.url) as (_, restarted):
            for replica_client in (restarted, *group.clients[1:]):
                ledger.verify_state(replica_client, group.logs)
    return (
        f"3 replicas, one killed, PostgreSQL crashed and restarted, during {ledger}: none lost or "
        f"brought back; {len(failures)} calls failed, all after the database's crash"
    )


def _pause_within_a_write(server, observer):
    for _ in range(300):
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(0.2)
        if observer.execute(_STUCK).fetchone()[0]:
            return
        server.process.send_signal(signal.SIGCONT)
        time.sleep(0.03)
    raise AssertionError("the replica was never caught holding a lock")


def run_paused(context, count):
    """Pause a replica inside a write: first in a search's audit entry, then also in changes."""
    ledger, latencies = ChangeLedger(context.workload), []
    with ExitStack() as stack:
        group = ReplicaGroup(context, stack, 2)
        (paused_server, _), (paused_client, live_client) = group.servers, group.clients
        observer = stack.enter_context(psycopg.connect(group.url, autocommit=True))
        stack.callback(paused_server.process.send_signal, signal.SIGCONT)
        for _ in range(10):
            ledger.apply_random_change(live_client)
        for number in range(count):
            with _run_background_load(
                [(ledger.apply_random_change if number else ledger.verify_search, paused_client)]
                * 3
            ):
                _pause_within_a_write(paused_server, observer)
                started = time.monotonic()
                try:
                    live_client.identify("g", context.workload.clean[0])
                    ledger.apply_random_change(live_client)
                finally:
                    latencies.append(time.monotonic() - started)
                    paused_server.process.send_signal(signal.SIGCONT)
        for client in group.clients:
            ledger.verify_state(client, group.logs)
    assert max(latencies) < _MAX_LOCK_WAIT, latencies
    return (
        f"a replica paused {count} times while it held a lock: the other answered a search and a "
        f"change within {max(latencies):.1f} s, and both were right afterwards"
    )


def run_connections(context, count):
    ledger, max_connections = ChangeLedger(context.workload), 0
    with ExitStack() as stack:
        group = ReplicaGroup(context, stack, count)
        observer = stack.enter_context(psycopg.connect(group.url, autocommit=True))
        workers = len(list_server_pids(group.servers[0])) - 1
        actions = [
            ledger.apply_random_change,
            ledger.verify_search,
            lambda client: client.get_gallery("g"),
        ] * 4
        with _run_background_load(
            [(action, client) for action in actions for client in group.clients]
        ) as failed:
            for _ in range(100):
                max_connections = max(
                    max_connections, observer.execute(f"SELECT count(*) {_SESSIONS}").fetchone()[0]
                )
                time.sleep(0.1)
        ledger.verify_state(group.clients[0], group.logs)
    assert "DATABASE_UNAVAILABLE" not in failed, f"{len(failed)} calls failed: {set(failed)}"
    assert max_connections / count <= _CLIENT_CONNECTION_LIMIT / 10, (
        f"{max_connections} connections"
    )
    return (
        f"{count} replicas of {workers} workers, each with {len(actions)} callers, held at most "
        f"{max_connections} connections"
    )
