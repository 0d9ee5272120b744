"""deploy/nginx.conf: the console and the API on PostgreSQL, behind TLS and a path prefix."""

import os
import shutil
import socket
import ssl
import subprocess
from contextlib import contextmanager

import httpx2
import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from standoff_server.store.db import schema
from tests.console.browser import (
    expect_image_loaded,
    expect_review_ready,
    get_button,
    get_column,
    get_row,
    navigate_to_section,
)
from tests.console.support import (
    UNSAFE_SUBJECT_ID,
    build_api_path,
    create_review,
    populate_gallery,
    run_http_server,
)
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    REPOSITORY_ROOT,
    encode_image,
    load_photo,
    wait_until,
    write_self_signed_certificate,
)

ANN = ENROLLED[0]
# Each temporary directory is a regular file by the time of the tests, so any use of one fails.
TEMPORARY_KINDS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextmanager
def run_nginx(directory, upstream_url):
    """Run the shipped configuration with this test's addresses and files; yield its URL and CA."""
    executable = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not executable:
        (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)(
            "nginx is not installed"
        )
    cert, _ = write_self_signed_certificate(directory, "tls")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = f"127.0.0.1:{placeholder.getsockname()[1]}"
    site = (REPOSITORY_ROOT / "deploy" / "nginx.conf").read_text()
    for shipped, replacement in {
        "server 127.0.0.1:8080": f"server {upstream_url.removeprefix('http://')}",
        "listen 443": f"listen {address}",
        "/etc/standoff": str(directory),
        "/var/log/nginx": str(directory),
    }.items():
        assert shipped in site
        site = site.replace(shipped, replacement)
    paths = "".join(f"{kind}_temp_path {directory}/{kind};" for kind in TEMPORARY_KINDS)
    pid_path = directory / "nginx.pid"
    (directory / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {pid_path}; events {{}} http {{ {paths}\n{site} }}"
    )
    command = [executable, "-e", "stderr", "-c", directory / "nginx.conf"]
    with subprocess.Popen(command) as process:
        try:
            wait_until(pid_path.exists)
            for kind in TEMPORARY_KINDS:
                (directory / kind).rmdir()
                (directory / kind).touch()
            yield f"https://{address}/standoff", cert
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def site(pipeline, postgres_cluster, tmp_path_factory):
    """Yield a server, and the URL and certificate of the nginx in front of it."""
    directory = tmp_path_factory.mktemp("proxy")
    options = {"database_url": postgres_cluster.create_database(), "behind_tls_proxy": True}
    with (
        run_http_server(pipeline, directory / "data", **options) as http_server,
        run_nginx(directory, http_server.url) as (url, cert),
    ):
        yield http_server, url, cert


@pytest.mark.parametrize("is_chunked", [False, True])
def test_large_upload_to_escaped_path_uses_no_temporary_file(site, is_chunked):
    http_server, url, cert = site
    http_server.client.create_gallery(gallery := f"large {is_chunked}")
    photo = encode_image(load_photo(ANN), ".jpg").ljust(20 * 2**20, b"0")
    response = httpx2.post(
        url + build_api_path("galleries", gallery, "subjects", UNSAFE_SUBJECT_ID, "photos"),
        content=iter([photo]) if is_chunked else photo,
        headers={"Authorization": f"Bearer {ADMIN_KEY}"},
        verify=ssl.create_default_context(cafile=cert),
        trust_env=False,
        timeout=60,
    )
    assert response.json()["subject_id"] == UNSAFE_SUBJECT_ID


def test_revocation_erasure_and_chain_check_through_console(site, open_page):
    http_server, url, _ = site
    client, gallery = http_server.client, ".."
    client.create_gallery(gallery)
    populate_gallery(client, gallery)
    create_review(client, gallery, ANN)

    def open_section(section, key):
        return open_page(url, gallery, section, key, ignore_https_errors=True)

    guard_name, guard_secret = http_server.create_key("review")
    guard_page, admin_page = open_section("review", guard_secret), open_section("keys", ADMIN_KEY)
    expect_review_ready(guard_page, ANN)
    get_button(get_row(admin_page, guard_name), "Revoke").click()
    get_button(admin_page, "Revoke key").click()
    expect(guard_page.get_by_role("alert")).to_contain_text("session has ended")
    expect(guard_page.get_by_alt_text("Probe")).to_have_count(0)

    manager_secret = http_server.create_key("enroll", "review", galleries=[gallery])[1]
    manager_pages = [open_section(section, manager_secret) for section in ("people", "review")]
    get_button(manager_pages[0], ANN).click()
    for page in manager_pages:
        expect_image_loaded(page.get_by_alt_text("Enrolled photo"))
    navigate_to_section(admin_page, "Galleries")
    get_button(get_row(admin_page, gallery), "Erase").click()
    admin_page.get_by_label("Type its name").fill(gallery)
    get_button(admin_page, "Erase gallery").click()
    for page in manager_pages:
        expect(page.get_by_alt_text("Enrolled photo")).to_have_count(0)
    expect(manager_pages[0].get_by_role("alert")).to_contain_text("has been erased")

    navigate_to_section(admin_page, "Audit")
    expect(admin_page.get_by_text("The chain is intact")).to_be_visible()
    admin_page.get_by_label("Action").fill("revoke")
    expect(get_column(admin_page, "Action")).to_have_count(1)
    expect(get_column(admin_page, "Action")).to_contain_text(guard_name)
    with http_server.server.service.store.database.begin_write() as connection:
        connection.exec_driver_sql("DROP TRIGGER audit_refuses_update ON audit")
        connection.execute(update(schema.audit).filter_by(sequence=2).values(outcome="altered"))
    get_button(admin_page, "Check the chain").click()
    expect(admin_page.get_by_role("alert")).to_contain_text("entry 2 is missing or was altered")
