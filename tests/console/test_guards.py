"""Sessions, cross-origin requests, Host validation and request size limits."""

import ssl
import tempfile
from contextlib import contextmanager

import httpx2
import numpy as np
import pytest

from standoff.arrays import MAX_MESSAGE_BYTES
from standoff_server.errors import SetupError
from standoff_server.http import bodies, sessions
from standoff_server.settings import Settings
from tests.console.support import (
    build_api_path,
    build_image_upload,
    run_http_server,
    send_raw_request,
)
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    block_worker,
    encode_image,
    load_photo,
    wait_until,
    write_self_signed_certificate,
)

ANN = ENROLLED[0]


@contextmanager
def open_session(http_server, secret):
    with httpx2.Client(base_url=http_server.url, trust_env=False, timeout=60) as browser:
        response = browser.post("/v1/session", headers={"Authorization": f"Bearer {secret}"})
        yield browser, response.headers["set-cookie"]


def test_session_cookie_omits_secret_and_is_invalid_after_key_revocation(http_server):
    name, secret = http_server.create_key("audit")
    with open_session(http_server, secret) as (browser, cookie):
        assert "HttpOnly" in cookie and "SameSite=strict" in cookie and secret not in cookie
        assert browser.get("/v1/session").json()["roles"] == ["audit"]
        assert browser.get("/v1/keys").status_code == 403
        http_server.client.revoke_key(name)
        assert browser.get("/v1/audit").status_code == 401


def test_session_ends_on_sign_out_and_on_expiry(http_server, monkeypatch):
    with open_session(http_server, ADMIN_KEY) as (browser, cookie):
        copied_cookie = {"Cookie": cookie.partition(";")[0]}
        assert http_server.request("GET", "/v1/keys", None, copied_cookie).status_code == 200
        browser.delete("/v1/session")
        assert http_server.request("GET", "/v1/keys", None, copied_cookie).status_code == 401
    monkeypatch.setattr(sessions, "LIFETIME_SECONDS", 0)
    with open_session(http_server, ADMIN_KEY) as (browser, _):
        assert browser.get("/v1/keys").status_code == 401


def test_cross_origin_request_cannot_use_session_cookie(http_server, review_gallery):
    subject = build_api_path("galleries", review_gallery, "subjects", ANN)
    with open_session(http_server, ADMIN_KEY) as (browser, _):
        for headers in (
            {},
            {"Origin": "null"},
            {"Origin": "http://elsewhere.example"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": http_server.url, "Sec-Fetch-Site": "same-site"},
        ):
            assert browser.delete(subject, headers=headers).json()["reason"] == "FOREIGN_ORIGIN"
        cross_site_headers = {"Sec-Fetch-Site": "cross-site"}
        assert browser.get(subject, headers=cross_site_headers).status_code == 403
        assert browser.get("/", headers=cross_site_headers).status_code == 200
        assert browser.delete(subject, headers={"Origin": http_server.url}).status_code == 204


@pytest.mark.parametrize(
    "host", ["elsewhere.example", "127.0.0.1.example", "192.0.2.1", "x@localhost", "[", ""]
)
def test_unknown_host_header_is_rejected(http_server, host):
    for path in ("/", "/v1/galleries"):
        assert (
            http_server.request("GET", path, headers={"Host": host}).json()["reason"]
            == "FOREIGN_HOST"
        )


def test_responses_set_no_store_and_content_security_policy(http_server, review_gallery):
    photo_id = http_server.client.get_subject(review_gallery, ANN).photos[0].id
    photo_path = build_api_path("galleries", review_gallery, "subjects", ANN, "photos", photo_id)
    for path in ("/", "/console/main.js", photo_path, "/v1/nothing"):
        headers = http_server.request("GET", path).headers
        assert headers["cache-control"] == "no-store"
        assert "default-src 'none'" in headers["content-security-policy"]
        assert "unsafe" not in headers["content-security-policy"]


def test_delete_with_empty_last_path_segment_returns_404(http_server, review_gallery):
    gallery = build_api_path("galleries", review_gallery)
    for path in (f"{gallery}/", f"{gallery}/subjects/"):
        assert http_server.request("DELETE", path, follow_redirects=True).status_code == 404
    assert http_server.client.get_gallery(review_gallery).subjects == 3


def test_unknown_form_field_or_query_parameter_is_rejected(http_server, review_gallery):
    identify = build_api_path("galleries", review_gallery, "identify")
    for options in ("data", "params"):
        response = http_server.request(
            "POST", identify, files=[build_image_upload(ANN)], **{options: {"fpri": "1e-6"}}
        )
        assert response.status_code == 400 and "fpri" in response.json()["message"]


def test_api_key_and_content_length_are_validated_before_reading_body(http_server, monkeypatch):
    form, key = (
        "Content-Type: multipart/form-data; boundary=x",
        f"Authorization: Bearer {ADMIN_KEY}",
    )
    with send_raw_request(
        http_server, "POST /v1/verify", form, "Content-Length: 100000000"
    ) as read_status:
        assert read_status() == 401
    oversized_length = f"Content-Length: {MAX_MESSAGE_BYTES + 1}"
    with send_raw_request(
        http_server, "POST /v1/verify", form, key, oversized_length
    ) as read_status:
        assert read_status() == 413
    chunked_response = http_server.request(
        "POST", "/v1/galleries", content=iter([b" " * 2**20, b"{}"])
    )
    assert chunked_response.json()["reason"] == "TOO_LARGE"
    monkeypatch.setattr(bodies, "_IDLE_TIMEOUT_SECONDS", 0)
    with send_raw_request(
        http_server, "POST /v1/verify", form, key, "Content-Length: 1000"
    ) as read_status:
        assert read_status() == 408


def test_large_upload_is_not_spooled_to_disk(http_server, review_gallery, monkeypatch):
    def fail_rollover(_):
        raise AssertionError("an upload was spooled to a temporary file")

    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", fail_rollover)
    probe = encode_image(np.repeat(np.repeat(load_photo(ANN), 5, 0), 5, 1), ".bmp")
    assert len(probe) > 2**21
    response = http_server.request(
        "POST", build_api_path("galleries", review_gallery, "identify"), files={"image": probe}
    )
    assert response.json()["match"]["subject_id"] == ANN


def test_client_disconnect_cancels_request(http_server, review_gallery):
    name, secret = http_server.create_key("match")
    request = http_server.http.build_request("POST", "/", files=[build_image_upload(ANN)])
    headers = [
        f"{header}: {request.headers[header]}" for header in ("content-type", "content-length")
    ]
    request_line = f"POST {build_api_path('galleries', review_gallery, 'identify')}"
    admission = http_server.server.service.admission
    with block_worker(http_server.server):
        with send_raw_request(
            http_server,
            request_line,
            f"Authorization: Bearer {secret}",
            *headers,
            body=request.read(),
        ):
            wait_until(lambda: admission.admitted_count == 1)
        wait_until(lambda: admission.admitted_count == 0)
    wait_until(lambda: http_server.client.query_audit(key=name))
    assert [entry.outcome for entry in http_server.client.query_audit(key=name)] == ["CANCELLED"]
    assert http_server.client.list_reviews(review_gallery) == []


def test_request_of_tab_that_displays_another_key_is_rejected(http_server):
    name, secret = http_server.create_key("audit")
    with open_session(http_server, secret) as (browser, _):
        response = browser.get("/v1/audit", headers={"Standoff-Expected-Key": "admin"})
        assert (response.status_code, response.json()["reason"]) == (409, "SESSION_CHANGED")
        assert browser.get("/v1/audit", headers={"Standoff-Expected-Key": name}).status_code == 200


def test_sign_in_is_audited_once(http_server):
    name, secret = http_server.create_key("review")
    with open_session(http_server, secret) as (browser, _):
        browser.get("/v1/session")
    entries = http_server.client.query_audit(key=name)
    assert [(entry.action, entry.outcome) for entry in entries] == [("SignIn", "ok")]


def test_non_loopback_listener_requires_tls():
    with pytest.raises(SetupError, match="needs TLS"):
        Settings(http="0.0.0.0:8080").require_safe_listener()


def test_mutual_tls_requires_client_certificate(pipeline, tmp_path):
    cert, key = write_self_signed_certificate(tmp_path, "server")
    anonymous_context = ssl.create_default_context(cafile=cert)
    client_context = ssl.create_default_context(cafile=cert)
    client_context.load_cert_chain(cert, key)
    tls = {"tls_cert": cert, "tls_key": key, "tls_client_ca": cert, "http_host": ["Desk.example"]}
    with run_http_server(pipeline, tmp_path / "data", verify=client_context, **tls) as http_server:
        assert http_server.url.startswith("https://")
        response = http_server.request("POST", "/v1/session", headers={"Host": "desk.example:443"})
        assert "Secure" in response.headers["set-cookie"]
        with pytest.raises(httpx2.TransportError):
            httpx2.get(http_server.url, verify=anonymous_context, trust_env=False)


def test_renewed_certificate_is_served_without_restart(pipeline, tmp_path):
    cert, key = write_self_signed_certificate(tmp_path, "server")
    renewed_cert, renewed_key = write_self_signed_certificate(tmp_path, "renewed")
    original_context, renewed_context = (
        ssl.create_default_context(cafile=path) for path in (cert, renewed_cert)
    )
    tls = {"tls_cert": cert, "tls_key": key}
    with run_http_server(pipeline, tmp_path / "data", **tls) as http_server:

        def is_trusted(context):
            try:
                return httpx2.get(http_server.url, verify=context, trust_env=False).is_success
            except httpx2.ConnectError:
                return False

        cert.write_bytes(renewed_cert.read_bytes())  # The key does not match it yet.
        assert is_trusted(original_context) and not is_trusted(renewed_context)
        key.write_bytes(renewed_key.read_bytes())
        assert is_trusted(renewed_context) and not is_trusted(original_context)
