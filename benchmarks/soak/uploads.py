"""Slow HTTP uploads stay within the byte budget, and do not delay other calls."""

import http.client
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import urlsplit

from benchmarks.soak.servers import (
    API_KEY,
    LONG_TIMEOUT,
    read_megabytes,
    read_peak_megabytes,
    reset_memory_peaks,
)
from standoff_server.middleware.admission import MAX_BUFFERED_BYTES

_CHUNK = bytes(2**20)
_CHUNK_COUNT = 200
_TRICKLE_SECONDS = 25  # longer than the server's grace period for an upload
_MAX_SEARCH_SECONDS = 5
_MAX_HEADER_SECONDS = 20


def _send_slow_upload(address, deadline):
    """Send most of an upload at once, then one byte a second until `deadline`, and disconnect."""
    with closing(http.client.HTTPConnection(*address, timeout=_TRICKLE_SECONDS)) as connection:
        connection.putrequest("POST", "/v1/galleries/g/identify")
        connection.putheader("Authorization", f"Bearer {API_KEY}")
        connection.putheader("Content-Length", len(_CHUNK) * _CHUNK_COUNT)
        connection.endheaders()
        outcome = "waited"
        with suppress(TimeoutError):
            for _ in range(_CHUNK_COUNT - 1):
                connection.send(_CHUNK)
            outcome = "admitted"
            while time.monotonic() < deadline:
                connection.send(b"0")
                time.sleep(1)
        return outcome


def _time_unfinished_headers(address):
    """Return the seconds until the server closes a connection whose headers never end."""
    with socket.create_connection(address, timeout=LONG_TIMEOUT) as connection:
        started = time.monotonic()
        connection.sendall(b"GET / HTTP/1.1\r\nHost: local")
        with suppress(ConnectionResetError):
            connection.recv(1)
        return time.monotonic() - started


def run_slow_uploads(context, count):
    photo = context.list_photos(1)[0][1].read_bytes()
    large_photo = photo.ljust(2_500_000, b"0")  # as large a file as a camera writes
    with (
        context.start_server("data", "--http", "127.0.0.1:0") as (server, client),
        ThreadPoolExecutor(count + 1) as pool,
    ):
        client.create_gallery("g")
        client.enroll("g", "someone", photo)
        client.identify("g", large_photo)
        url = urlsplit(server.http)
        address, deadline = (url.hostname, url.port), time.monotonic() + _TRICKLE_SECONDS
        idle_megabytes = read_megabytes(server)
        reset_memory_peaks(server)
        header_future = pool.submit(_time_unfinished_headers, address)
        upload_futures = [pool.submit(_send_slow_upload, address, deadline) for _ in range(count)]
        search_seconds = 0
        while (started := time.monotonic()) < deadline:
            client.identify("g", large_photo)
            search_seconds = max(search_seconds, time.monotonic() - started)
            time.sleep(1)
        outcomes = Counter(future.result() for future in upload_futures)
        added_megabytes = read_peak_megabytes(server) - idle_megabytes
    result = (
        f"{count} slow uploads of {_CHUNK_COUNT} MiB added {added_megabytes} MB "
        f"({outcomes['admitted']} admitted); the slowest search took {search_seconds:.1f} s; "
        f"unfinished headers were closed after {header_future.result():.0f} s"
    )
    assert (
        outcomes["admitted"]
        and added_megabytes < MAX_BUFFERED_BYTES / 1e6
        and search_seconds < _MAX_SEARCH_SECONDS
        and header_future.result() < _MAX_HEADER_SECONDS
    ), result
    return result
