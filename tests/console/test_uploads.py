"""The encodings of an upload, the messages for invalid requests, and slow clients."""

import base64
import csv
import io
from contextlib import suppress

import cv2
import numpy as np
import pytest

from standoff_server.http import protocol
from standoff_server.http.routes import reviews
from standoff_server.middleware import admission
from tests.console.support import (
    build_api_path,
    format_request_head,
    open_socket,
    read_status,
    store_matches,
)
from tests.support import ADMIN_KEY, ENROLLED, encode_image, load_photo, wait_until

ANN, DAN = ENROLLED[0], ENROLLED[3]
PHOTO = encode_image(load_photo(ANN), ".jpg")
BASE64_PHOTO = base64.b64encode(PHOTO).decode()
BEARER = f"Authorization: Bearer {ADMIN_KEY}"
JSON_TYPE = {"Content-Type": "application/json"}
MULTIPART_TYPE = {"Content-Type": "multipart/form-data; boundary=part"}


def build_multipart(disposition):
    head = f"--part\r\nContent-Disposition: form-data{disposition}\r\n\r\n".encode()
    return {"content": head + PHOTO + b"\r\n--part--\r\n", "headers": MULTIPART_TYPE}


def test_all_encodings_give_equal_result(http_server, review_gallery):
    path = build_api_path("galleries", review_gallery, "identify")
    expected = http_server.request("POST", path, files={"image": PHOTO}, data={"top_k": 2}).json()
    assert expected["match"]["subject_id"] == ANN and len(expected["candidates"]) == 2
    for request in (
        {"content": PHOTO},
        {"content": PHOTO, "headers": {"Content-Type": "image/jpeg"}},
        {"content": PHOTO, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"content": iter([PHOTO[:99], PHOTO[99:]])},
        {"json": {"image": BASE64_PHOTO, "fpir": None}},
        {"json": {"image": [base64.encodebytes(PHOTO).decode()]}},
        {"json": {"image": f"data:image/jpeg;base64,{BASE64_PHOTO}"}},
        {"json": {"image": base64.urlsafe_b64encode(PHOTO).decode().rstrip("=")}},
        build_multipart('; name="image"'),
        build_multipart('; name="image"; filename=""'),
        build_multipart('; filename="ann.jpg"'),
    ):
        assert http_server.request("POST", path, params={"top_k": 2}, **request).json() == expected


def test_json_upload_takes_structured_fields(http_server, review_gallery):
    path = build_api_path("galleries", review_gallery, "subjects", ANN, "photos")
    http_server.request("POST", path, json={"image": BASE64_PHOTO, "metadata": {"room": [7]}})
    assert http_server.client.get_subject(review_gallery, ANN).metadata == {"room": [7]}
    body = {"image": BASE64_PHOTO, "reference": BASE64_PHOTO, "box": [40, 30, 95, 120]}
    assert http_server.request("POST", "/v1/verify", json=body).json()["is_match"]


def test_clip_is_enrolled_and_identified(http_server, review_gallery, tmp_path, monkeypatch):
    clip_path = tmp_path / "walk.mp4"
    writer = cv2.VideoWriter(str(clip_path), cv2.VideoWriter.fourcc(*"mp4v"), 10, (180, 180))
    for shift in range(6):
        writer.write(np.roll(load_photo(DAN), shift, axis=1))
    writer.release()
    clip, gallery_path = clip_path.read_bytes(), build_api_path("galleries", review_gallery)
    path = f"{gallery_path}/subjects/{DAN}/photos"
    photos = http_server.request("POST", path, files={"image": clip}).json()["photos"]
    assert 0 < len(photos) < 6 and all(photo["frame_index"] is not None for photo in photos)
    result = http_server.request("POST", f"{gallery_path}/identify", content=clip).json()
    assert (result["match"]["subject_id"], result["frames"]) == (DAN, 6)
    monkeypatch.setattr(admission, "MAX_BUFFERED_BYTES", 6 * 180 * 180 * 3)
    response = http_server.request("POST", f"{gallery_path}/identify", content=clip)
    assert response.json()["reason"] == "OVERLOADED"


def test_detect_and_preview_use_original_coordinates(http_server):
    image = encode_image(cv2.resize(load_photo(ANN), (1440, 1260)), ".tiff")
    (detection,) = http_server.request("POST", "/v1/detect", content=image).json()
    assert detection["box"] == list(http_server.client.detect(image)[0].box)
    preview = http_server.request("POST", "/v1/preview", content=image).json()
    pixels = cv2.imdecode(np.frombuffer(base64.b64decode(preview["jpeg"]), np.uint8), 1)
    assert (preview["width"], preview["height"], pixels.shape) == (1440, 1260, (896, 1024, 3))


INVALID_REQUESTS = {
    "image is required": ("POST /v1/detect", {}),
    "image must be a file's content in base64": ("POST /v1/detect", {"json": {"image": "a.jpg"}}),
    "image must have 1 value, got 2": ("POST /v1/detect", {"files": [("image", PHOTO)] * 2}),
    "photo is not a known field": ("POST /v1/detect", {"files": {"photo": PHOTO}}),
    "box must be UTF-8 text, got a file": ("POST /v1/detect", {"files": {"box": PHOTO}}),
    "fmr must be a number": ("POST /v1/verify?fmr=low", {"content": PHOTO}),
    "rerank must be true or false": ("POST /v1/verify?rerank=2", {"content": PHOTO}),
    "the multipart body is malformed": (
        "POST /v1/verify",
        {"content": b"--part\r\n\0\r\n", "headers": MULTIPART_TYPE},
    ),
    "the multipart body has no closing boundary": (
        "POST /v1/verify",
        {"content": b"--part\r\n\r\ncut", "headers": MULTIPART_TYPE},
    ),
    "a JSON body must have <= 100,000 values": ("POST /v1/verify", {"json": [[]] * 60_000}),
    "the request body must be valid JSON": (
        "POST /v1/galleries",
        {"content": b"{", "headers": JSON_TYPE},
    ),
    "the request body must be a JSON object, with Content-Type: application/json": (
        "POST /v1/galleries",
        {"data": {"name": "g"}},
    ),
    "name must be a string; colour is not a known field": (
        "POST /v1/galleries",
        {"json": {"name": 1, "colour": 2}},
    ),
    "expires_at must be in the years 1970 to 9998, got 1900-01-01T00:00:00+00:00": (
        "PATCH /v1/galleries/g",
        {"json": {"expires_at": "1900-01-01T00:00:00Z"}},
    ),
    "a field has an unsupported value: NaN, infinity, a number out of range or invalid Unicode": (
        "PATCH /v1/galleries/g/subjects/s",
        {"content": b'{"metadata": {"a": NaN}}', "headers": JSON_TYPE},
    ),
    "gallery must be percent-encoded UTF-8": ("GET /v1/galleries/%FF", {}),
    "page_size must be <= 1000": ("GET /v1/audit?page_size=1001", {}),
    "since must have a time zone, as in 2030-01-31T09:00:00Z": (
        "GET /v1/audit?since=2030-01-01T00:00",
        {},
    ),
}


@pytest.mark.parametrize("message", INVALID_REQUESTS)
def test_invalid_request_names_its_field_and_requirement(http_server, message):
    request_line, options = INVALID_REQUESTS[message]
    response = http_server.request(*request_line.split(), **options)
    assert (response.status_code, response.json()["message"]) == (400, message)


def test_slow_upload_keeps_its_reservation_until_another_request_needs_it(http_server, monkeypatch):
    body_bytes, budget = 2**20, http_server.server.service.dispatcher._byte_budget
    monkeypatch.setattr(admission, "MAX_BUFFERED_BYTES", body_bytes * 3 // 2)
    monkeypatch.setattr(admission, "_UPLOAD_GRACE_SECONDS", 0)
    monkeypatch.setattr(admission, "_UPLOAD_CHECK_SECONDS", 0.01)
    monkeypatch.setattr(admission, "_MIN_UPLOAD_BYTES_PER_SECOND", float("inf"))
    body = PHOTO.ljust(body_bytes, b"0")
    head = format_request_head("POST /v1/detect", BEARER, f"Content-Length: {body_bytes}")
    with open_socket(http_server) as slow_connection:
        slow_connection.sendall(head + body[:-1])
        wait_until(lambda: budget.reserved_bytes)
        assert http_server.request("POST", "/v1/detect", content=PHOTO).status_code == 200
        wait_until(lambda: budget.reserved_bytes == body_bytes)
        assert http_server.request("POST", "/v1/detect", content=body).status_code == 200
        assert read_status(slow_connection) == 503
    wait_until(lambda: budget.reserved_bytes == 0)


@pytest.mark.parametrize(
    ("previous_request", "unfinished_data"),
    [
        (b"", b""),
        (b"", b"GET / HTTP/1.1\r\nHo"),
        (format_request_head("HEAD /"), b"GET / HT"),
        (format_request_head("POST /v1/detect", "Content-Length: 99"), b"a rejected body"),
    ],
)
def test_connection_without_complete_headers_is_closed(
    http_server, monkeypatch, previous_request, unfinished_data
):
    if not previous_request:
        monkeypatch.setattr(protocol, "_HEADER_TIMEOUT_SECONDS", 0.05)
    with open_socket(http_server) as connection:
        if previous_request:
            connection.sendall(previous_request)
            read_status(connection)
            monkeypatch.setattr(protocol, "_HEADER_TIMEOUT_SECONDS", 0.05)
        with suppress(ConnectionError):  # An open connection fails the test with TimeoutError.
            connection.sendall(unfinished_data)
            while connection.recv(4096):
                pass


def test_endless_header_is_not_buffered(http_server, monkeypatch):
    monkeypatch.setattr(protocol, "_HEADER_TIMEOUT_SECONDS", 600)
    with open_socket(http_server) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\nCookie: " + b"x" * 2**26)


def test_sightings_export_spans_pages_and_escapes_formulas(
    http_server, review_gallery, monkeypatch
):
    http_server.client.update_gallery(review_gallery, sighting_seconds=3600)
    store_matches(http_server, review_gallery, ANN, count=5, camera='=1+1,"é"')
    store_matches(http_server, review_gallery, ENROLLED[1])
    monkeypatch.setattr(reviews, "_EXPORT_PAGE_SIZE", 2)
    path = build_api_path("galleries", review_gallery, "sightings.csv")
    response = http_server.request("GET", path, params={"subject_id": ANN})
    header, *rows = csv.reader(io.StringIO(response.content.decode("utf-8-sig")))
    assert header[:4] == ["subject_id", "camera", "start", "end"]
    assert [row[:2] for row in rows] == [[ANN, '\'=1+1,"é"']] * 5
