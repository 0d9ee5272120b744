"""Helpers that run an HTTP server, and populate galleries and their reviews."""

import secrets
import socket
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

import httpx2

from standoff_server.http.server import serve_http
from standoff_server.services.cameras import record_camera_state
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.matches import MatchDetails, NewMatch
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    RunningServer,
    encode_image,
    load_photo,
    run_on_server_loop,
    run_server,
)

# Contains markup, a slash, a percent escape and a query, which pages and paths must escape.
UNSAFE_SUBJECT_ID = 'a/b <img src=x onerror="alert(1)"> %2F?é#'


@dataclass
class HttpTestServer:
    url: str
    server: RunningServer
    http: httpx2.Client

    @property
    def client(self):
        return self.server.client

    def request(self, method, path, key=ADMIN_KEY, headers=(), **options):
        bearer = {"Authorization": f"Bearer {key}"} if key else {}
        return self.http.request(method, path, headers=bearer | dict(headers), **options)

    def create_key(self, *roles, **options):
        """Create an API key with `roles`, and return its name and secret."""
        name = f"{'-'.join(roles)}-{secrets.token_hex(3)}"
        return name, self.client.create_key(name, roles, **options)


@contextmanager
def run_http_server(pipeline, data_directory, verify=True, **options):
    with run_server(pipeline, data_directory, http="127.0.0.1:0", **options) as server:
        stack = AsyncExitStack()
        url = run_on_server_loop(
            server,
            stack.enter_async_context(serve_http(server.service.dispatcher, server.settings)),
        )
        try:
            with httpx2.Client(base_url=url, trust_env=False, timeout=60, verify=verify) as http:
                yield HttpTestServer(url, server, http)
        finally:
            run_on_server_loop(server, stack.aclose())


def open_socket(http_server):
    address = urlsplit(http_server.url)
    return socket.create_connection((address.hostname, address.port), timeout=60)


def format_request_head(request_line, *headers):
    return "\r\n".join((f"{request_line} HTTP/1.1", "Host: localhost", *headers, "", "")).encode()


def read_status(connection):
    return int(connection.recv(4096).split()[1])


@contextmanager
def send_raw_request(http_server, request_line, *headers, body=b""):
    """Send a possibly incomplete request, and yield a function that reads the response status."""
    with open_socket(http_server) as connection:
        connection.sendall(format_request_head(request_line, *headers) + body)
        yield lambda: read_status(connection)


def build_api_path(*names):
    return "/v1/" + "/".join(quote(str(name), safe="") for name in names)


def build_image_upload(name, index=0, field="image"):
    """Return a test photo as a multipart file for the form field `field`."""
    return field, (f"{name}-{index}.png", encode_image(load_photo(name, index)))


def populate_gallery(client, gallery, subject_count=3):
    """Enable review retention in `gallery`, and enroll `subject_count` subjects."""
    client.update_gallery(gallery, review_seconds=3600, default_fpir=0.01)
    for name in ENROLLED[:subject_count]:
        client.enroll(gallery, name, load_photo(name), metadata={"badge": name.upper()})


def create_review(client, gallery, name, camera="gate", variant=0):
    """Identify `name` and return the new review. Each `variant` gives a distinct probe crop."""
    probe = (load_photo(name) * (0.9 - variant / 50)).astype("uint8")
    assert client.identify(gallery, probe, camera=camera).match.subject_id == name
    return client.list_reviews(gallery)[0]


def store_matches(
    http_server, gallery_name, name, count=1, camera="gate", span=None, modality="face"
):
    """Store `count` simulated matches of the subject `name`, without running a search."""
    store, picture = http_server.server.service.store, encode_image(load_photo(name, 1), ".jpg")
    with store.database.begin_write() as connection:
        gallery = galleries.find_gallery(connection, gallery_name)
        subject = store.subjects.find_subject(connection, gallery, name)
        details = MatchDetails(camera, span, modality, subject.photos[0].id, 0.7, 1e-4)
        store.matches.add_matches(
            connection, gallery, [NewMatch(subject.id, picture, details)] * count
        )


def report_camera(http_server, gallery_name, camera, state):
    record_camera_state(http_server.server.service.store, [gallery_name], camera, state, "", None)
