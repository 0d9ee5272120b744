"""Identify over HTTP versus gRPC, and the latency of each console page's data in a large store.

python -m benchmarks.console DIRECTORY, where DIRECTORY/<person>/<photos> has the faces.
"""

import argparse
import json
import os
import statistics
import tempfile
import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from sqlalchemy import bindparam, update

from benchmarks import common
from benchmarks.load import LoadTiming, Workload, run_load
from standoff import Client
from standoff_server.commands.launch import launch_server
from standoff_server.settings import Settings
from standoff_server.store.audit import Involvement, PendingAuditEntry, index
from standoff_server.store.db.schema import vault
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.matches import MatchDetails, NewMatch
from standoff_server.store.store import Store

GALLERY = "/v1/galleries/staff"
ROUNDS, REPEATS, CAMERAS = 3, 7, 20


class HttpClient:
    """An HTTP client with one keep-alive connection per thread."""

    def __init__(self, server):
        self._address, self._local = urlsplit(server.http).netloc, threading.local()
        self._headers = {"Authorization": f"Bearer {server.key}"}

    def send(self, method, path, body=None, **headers):
        if not hasattr(self._local, "connection"):
            self._local.connection = HTTPConnection(self._address)
        self._local.connection.request(method, path, body, self._headers | headers)
        response = self._local.connection.getresponse()
        content = response.read()
        assert response.status in (200, 422) if body else response.status == 200, content
        return content if "image" in response.getheader("content-type") else json.loads(content)

    def get(self, path, **query):
        return self.send("GET", f"{path}?{urlencode(query)}")

    def identify(self, jpeg):
        boundary = os.urandom(16).hex()
        part = f'--{boundary}\r\nContent-Disposition: form-data; name="image"; filename="p"\r\n\r\n'
        body = part.encode() + jpeg + f"\r\n--{boundary}--\r\n".encode()
        content_type = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        return self.send("POST", f"{GALLERY}/identify", body, **content_type)


def compare_transports(workload, seconds):
    """Time Identify over both transports, interleaved so that machine noise affects both."""
    with common.start_server("--http", "127.0.0.1:0", "--log-level", "WARNING") as (server, client):
        workload.enroll_subjects(client, "staff")
        distractor_count = 1000 - client.get_gallery("staff").subjects
        names = [f"other-{position}" for position in range(distractor_count)]
        client.import_templates("staff", names, workload.simulate_distractors(distractor_count, 0))
        calls = {
            "gRPC": lambda jpeg: client.identify("staff", jpeg),
            "HTTP": HttpClient(server).identify,
        }
        common.print_header("Identify, 1,000 templates", *calls, "HTTP's rate over gRPC's")
        for callers in (1, 8):
            rounds = [
                [run_load(call, workload.clean, callers, seconds) for call in calls.values()]
                for _ in range(ROUNDS)
            ]
            grpc, http = map(LoadTiming.merge_rounds, zip(*rounds, strict=True))
            common.print_row(f"{callers} at once", grpc, http, f"{http.rate / grpc.rate:.2f}")


def iter_subject_records(people):
    """Yield each subject's vault record with metadata. UpdateSubject would take minutes."""
    for position, subject in enumerate(people):
        details = {
            "name": f"Given{position % 997} Family{position}",
            "department": f"Unit {position % 40}",
        }
        yield f"{subject.name}\n{json.dumps(details)}".encode()


def fill_store(settings, args, picture):
    """Give every subject metadata, and add simulated reviews and audit entries."""
    with closing(Store(settings, serving=True)) as store:
        with store.database.begin_write() as connection:
            gallery = galleries.get_gallery(connection, "staff")
            people = store.subjects.list_subjects(connection, gallery, 0, args.subjects)
            records = [
                {
                    "record_id": subject.record_id,
                    "data": store.vault.encrypt_value(subject.record_id, record),
                }
                for subject, record in zip(people, iter_subject_records(people), strict=True)
            ]
            connection.execute(update(vault).where(vault.c.id == bindparam("record_id")), records)
            reviews = [
                NewMatch(
                    people[position % len(people)].id,
                    picture,
                    MatchDetails(f"camera-{position % CAMERAS}", None, "face", 0, 0.6, 1e-5, False),
                )
                for position in range(args.reviews)
            ]
            store.matches.add_matches(connection, gallery, reviews)
        for position in range(args.entries):
            entry = PendingAuditEntry(
                "Identify",
                f"{position:016x}",
                f"key-{position % CAMERAS}",
                "staff",
                outcome="match",
            )
            entry.camera = f"camera-{position % CAMERAS}"
            entry.add_subjects(
                Involvement.MATCHED, [people[position * 7919 % len(people)].pseudonym]
            )
            commit = store.audit.append_entry(entry)
            if position % 10_000 == 0:
                commit.result()
        store.audit.flush_pending()
        while index.index_next_run(store.audit.database):
            pass
    return people


def build_page_loaders(http, people):
    """Return, by console page, a function that sends the requests that the page sends."""
    first, last = people[0], people[-1]
    day = {"since": "2020-01-01T00:00:00Z", "until": "2020-01-02T00:00:00Z"}
    today = datetime.now(UTC).strftime("%Y-%m-%dT00:00:00Z")

    def create_list_loader(path, **query):
        return lambda: http.get(path, page_size=50, **query)

    def create_audit_loader(**query):
        return create_list_loader("/v1/audit", newest_first=True, **query)

    def find_subject(query):
        token = 0
        while True:
            page = http.get(f"{GALLERY}/subjects", query=query, page_size=50, page_token=token)
            if page["subjects"]:
                return
            token = page["next_page_token"]
            assert token, f"no subject matches query {query!r}"

    def load_review_page():
        http.get(f"{GALLERY}/review-summary")
        queue = http.get(f"{GALLERY}/reviews", state="waiting", page_size=50)["reviews"]
        http.get(f"{GALLERY}/reviews/{queue[0]['id']}")

    def load_person_page():
        subject = f"{GALLERY}/subjects/{first.name}"
        http.get(f"{subject}/photos/{http.get(subject)['photos'][0]['id']}")

    def load_status_page():
        for path in ("/v1/info", "/v1/status", f"{GALLERY}/review-summary"):
            http.get(path)

    return {
        "Galleries": lambda: None,
        "Review": load_review_page,
        "History, of a person": create_list_loader(f"{GALLERY}/reviews", subject_id=first.name),
        "History, of a camera": create_list_loader(
            f"{GALLERY}/reviews", camera="camera-3", since=today
        ),
        "History, of an empty day": create_list_loader(f"{GALLERY}/reviews", **day),
        "People, the last page": create_list_loader(
            f"{GALLERY}/subjects", page_token=people[-50].id
        ),
        "People, one opened": load_person_page,
        "People, finding the last by id": lambda: find_subject(last.name),
        "People, finding the last by metadata": lambda: find_subject(f"family{len(people) - 1}"),
        "Flagged": lambda: http.get(f"{GALLERY}/flagged-photos"),
        "Audit": create_audit_loader(),
        "Audit, of a person": create_audit_loader(gallery="staff", subject_id=last.name),
        "Audit, of a rare action": create_audit_loader(action="CreateGallery"),
        "Audit, of an empty day": create_audit_loader(**day),
        "Keys": lambda: http.get("/v1/keys"),
        "Status": load_status_page,
    }


def time_pages(workload, args, temporary_directory):
    data, key_file = temporary_directory / "data", None
    flags = ["--models", common.MODELS_DIRECTORY, "--http", "127.0.0.1:0"]
    if args.encrypted:
        key_file = temporary_directory / "key"
        key_file.write_text(os.urandom(32).hex())
        flags += ["--encryption-key", key_file]
    with launch_server(data, *flags) as server, Client(server.address, server.key) as client:
        workload.enroll_subjects(client, "staff")
        client.update_gallery("staff", review_seconds=86_400)
        distractor_count = args.subjects - client.get_gallery("staff").subjects
        names = [f"other-{position}" for position in range(distractor_count)]
        client.import_templates("staff", names, workload.simulate_distractors(distractor_count, 1))
    people = fill_store(Settings(data=data, encryption_key=key_file), args, workload.enrolled[0])
    with launch_server(data, *flags) as server:
        http = HttpClient(server)
        sizes = f"{len(people):,} subjects, {args.entries:,} entries, {args.reviews:,} reviews"
        common.print_header(sizes, "median ms", "slowest ms", "server CPU ms")
        for name, load_page in build_page_loaders(http, people).items():
            latencies, cpu = [], common.read_cpu_seconds(server.process.pid)
            for _ in range(REPEATS):
                started = time.perf_counter()
                http.get("/v1/galleries")  # Every page begins with this.
                load_page()
                latencies.append(1000 * (time.perf_counter() - started))
            cpu = 1000 * (common.read_cpu_seconds(server.process.pid) - cpu) / REPEATS
            common.print_row(name, statistics.median(latencies), max(latencies), cpu)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="DIRECTORY/<person>/<photos>")
    parser.add_argument("--only", choices=("identify", "pages"), help="run one of the two parts")
    parser.add_argument("--seconds", type=float, default=3, help="duration of each Identify round")
    parser.add_argument("--subjects", type=int, default=100_000, help="subjects in the gallery")
    parser.add_argument("--entries", type=int, default=1_000_000, help="entries in the audit log")
    parser.add_argument("--reviews", type=int, default=20_000, help="stored reviews")
    parser.add_argument("--encrypted", action="store_true", help="time an encrypted store's pages")
    args = parser.parse_args()
    print(common.describe_hardware())
    workload = Workload(common.create_pipeline(), args.directory, max_subjects=40)
    if args.only != "pages":
        compare_transports(workload, args.seconds)
    if args.only != "identify":
        with tempfile.TemporaryDirectory() as temporary_directory:
            time_pages(workload, args, Path(temporary_directory))


if __name__ == "__main__":
    main()
