"""Generate format-N.tar.xz, the data that a release stores. It contains no face images.

Commit 740397d writes format 1, and commit 08acb71 writes format 2.

Run it with PostgreSQL, the base models and that commit's packages, whose names it imports:

    cd RELEASED_CHECKOUT && PYTHONPATH=. .venv/bin/python THIS_CHECKOUT/tests/released/make.py N

Each store receives the same requests, and STORE.json records that version's responses.
"""

import hashlib
import json
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import cv2
import numpy as np

from benchmarks import postgres
from standoff import Client, Frame
from standoff_server.commands.launch import launched
from tests.support import body, encoded, pooling_pack, vectors

DISTANT_EXPIRY = datetime(2200, 1, 1, tzinfo=UTC)
FORMAT_VERSION = int(sys.argv[1])


def run_cli(*arguments):
    subprocess.run([sys.executable, "-m", "standoff", *map(str, arguments)], check=True)


def make_pack(output_directory, temporary_directory):
    pack = pooling_pack(output_directory / "pack", "body_encoder", 128, 64)
    for outfit in range(100, 160):
        (subject_directory := temporary_directory / "people" / str(outfit)).mkdir(parents=True)
        for seed in range(3):
            cv2.imwrite(str(subject_directory / f"{seed}.png"), body(outfit, seed))
    run_cli("calibrate", temporary_directory / "people", "--modality", "body", "--out", pack)
    for plot in pack.glob("*.png"):
        plot.unlink()


def populate_store(client):
    """Create the galleries, subjects and API keys, and return the keys' secrets by name."""
    client.create_gallery("staff", default_fpir=0.02, expires_at=DISTANT_EXPIRY)
    client.create_gallery("closed later")
    client.create_gallery("empty")
    client.import_templates("staff", [f"p{index // 2}" for index in range(8)], vectors(8))
    client.import_templates("empty", ["gone"], vectors(1))
    client.delete_subject("empty", "gone")
    client.import_templates("closed later", ["visitor"], vectors(1, 1))
    client.update_subject("staff", "p0", metadata={"이름": "Zoë"}, expires_at=DISTANT_EXPIRY)
    for outfit in range(3):
        figures = [encoded(body(outfit, seed)) for seed in range(2)]
        client.enroll("staff", f"figure{outfit}", figures, modality="body", metadata={"n": outfit})
    if FORMAT_VERSION == 1:  # Later releases refuse a photo that shows no face.
        cells = np.random.default_rng(0).integers(90, 160, (14, 14, 3), np.uint8)
        client.enroll(
            "staff", "wall", Frame(encoded(cells.repeat(8, 0).repeat(8, 1)), aligned=True)
        )
    client.identify("staff", body(0, 5), modality="body")
    secrets = {name: client.create_key(name, ["match"]) for name in ("gate", "leaks later", "old")}
    client.revoke_key("old")
    if FORMAT_VERSION >= 2:
        populate_reviews(client)
        client.create_gallery("deleted")
        client.create_key("limited", ["match"], galleries=["staff", "deleted"])
        client.delete_gallery("deleted")
    return secrets


def populate_reviews(client):
    """Store a confirmed, a rejected and a waiting review, which are retained for a century."""
    client.update_gallery("staff", review_seconds=100 * 365 * 86_400)
    for outfit in range(3):
        client.identify(
            "staff", body(outfit, 6), modality="body", fpir=0.2, camera=f"gate {outfit}"
        )
    _, rejected, confirmed = client.list_reviews("staff")
    client.confirm_review("staff", confirmed.id, "the same stripes")
    client.reject_review("staff", rejected.id, "other stripes")


def describe_reviews(client):
    return [
        [
            *(review.id, review.subject_id, review.time.isoformat(), review.camera, review.score),
            *(review.state, review.reviewer, review.note),
            hashlib.sha256(client.get_review("staff", review.id).picture or b"").hexdigest(),
        ]
        for review in client.list_reviews("staff")
    ]


def write_expected_responses(client, secrets, path):
    def hash_crop(outfit):
        result = client.identify("staff", body(outfit, 5), modality="body", include_crops=True)
        return hashlib.sha256(result.candidates[0].crop).hexdigest()

    galleries = {
        gallery.name: {
            subject.subject_id: {
                "pseudonym": subject.pseudonym,
                "metadata": subject.metadata,
                "photos": [
                    [photo.id, photo.modality, photo.digest, photo.imported]
                    for photo in subject.photos
                ],
            }
            for subject in client.list_subjects(gallery.name)
        }
        for gallery in client.list_galleries()
    }
    crops = [hash_crop(outfit) for outfit in range(3)]
    reviews = describe_reviews(client) if FORMAT_VERSION >= 2 else []
    audit = [
        [entry.sequence, entry.action, entry.pseudonyms, entry.hash]
        for entry in client.query_audit()
    ]
    expected = {"galleries": galleries, "crops": crops, "secrets": secrets, "audit": audit}
    path.write_text(json.dumps(expected | {"reviews": reviews}))


@contextmanager
def launch_populated_server(output_directory, name, *flags):
    with (
        launched(output_directory / name, "--pack", output_directory / "pack", *flags) as server,
        Client(server.address, server.key) as client,
    ):
        write_expected_responses(client, populate_store(client), output_directory / f"{name}.json")
        yield server, client
    (output_directory / f"{name}.log").unlink()


def generate_stores(output_directory, temporary_directory):
    make_pack(output_directory, temporary_directory)
    with launch_populated_server(output_directory, "folder"):
        pass
    (output_directory / "encryption.key").write_text("a key that guards only drawn figures")
    with launch_populated_server(
        output_directory, "encrypted", "--encryption-key", output_directory / "encryption.key"
    ) as (server, _):
        server.process.kill()  # This leaves its write-ahead logs on disk.
    with launch_populated_server(output_directory, "backed-up") as (_, client):
        run_cli("backup", output_directory / "backup.db", "--data", output_directory / "backed-up")
        client.delete_subject("staff", "p3")
        client.delete_photo("staff", "p2", client.get_subject("staff", "p2").photos[0].id)
        client.delete_gallery("closed later")
        client.revoke_key("leaks later")
    (output_directory / "backed-up" / "erasures.log").rename(output_directory / "erasures.log")
    (output_directory / "backed-up").rename(temporary_directory / "backed-up")
    with postgres.cluster() as cluster:
        url = cluster.new_database()
        with launch_populated_server(output_directory, "postgresql", "--database-url", url):
            pass
        dump = [postgres.programs() / "pg_dump", "--inserts", "--no-owner", url]
        lines = subprocess.run(dump, check=True, capture_output=True, text=True).stdout.splitlines()
    # Commands that start with a backslash are for psql, not the server.
    (output_directory / "postgresql.sql").write_text(
        "\n".join(line for line in lines if not line.startswith("\\"))
    )


def strip_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as output_directory,
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        generate_stores(Path(output_directory), Path(temporary_directory))
        with tarfile.open(
            Path(__file__).with_name(f"format-{FORMAT_VERSION}.tar.xz"), "w:xz"
        ) as archive:
            archive.add(output_directory, ".", filter=strip_owner)
