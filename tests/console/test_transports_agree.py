"""HTTP and gRPC return equal results. SDK results are compared as `standoff --json` prints them."""

import base64
import json

import numpy as np
import pytest

from standoff import StandoffError, Stokes
from standoff.cli.common import print_json
from tests.console.support import (
    UNSAFE_SUBJECT_ID,
    build_api_path,
    build_image_upload,
    create_review,
    populate_gallery,
)
from tests.support import ENROLLED, NON_MATED, encode_image, load_photo

GALLERY = "parity"
ANN, BOB = ENROLLED[:2]
BLANK = encode_image(np.full((180, 180, 3), 128, np.uint8))


def encode_photo(name, index=0):
    return build_image_upload(name, index)[1][1]


def build_get_request(*names, **params):
    return {"method": "GET", "path": build_api_path(*names), "params": params}


def build_post_request(*names, files, **fields):
    uploads = [(name, ("file", content)) for name, content in files]
    return {"method": "POST", "path": build_api_path(*names), "files": uploads, "data": fields}


def build_identify_request(probe, **fields):
    return build_post_request("galleries", GALLERY, "identify", files=[("image", probe)], **fields)


def build_page_json(name, page):
    return {name: page[0], "next_page_token": page[1]}


@pytest.fixture(scope="module")
def client(http_server):
    http_server.client.create_gallery(GALLERY)
    populate_gallery(http_server.client, GALLERY)
    http_server.client.enroll(
        GALLERY, UNSAFE_SUBJECT_ID, load_photo(ENROLLED[3]), metadata={"n": 2**60 + 1, "é": [None]}
    )
    http_server.client.confirm_review(
        GALLERY, create_review(http_server.client, GALLERY, ANN).id, "noted"
    )
    yield http_server.client
    http_server.client.delete_gallery(GALLERY)


TWO_FACE_IMAGE = encode_image(np.hstack([load_photo(ANN), load_photo(NON_MATED[0])]))
SUCCESS_CASES = {
    "match": (
        lambda sdk: sdk.identify(GALLERY, encode_photo(ANN)),
        build_identify_request(encode_photo(ANN)),
    ),
    "non-mated": (
        lambda sdk: sdk.identify(GALLERY, encode_photo(NON_MATED[0])),
        build_identify_request(encode_photo(NON_MATED[0])),
    ),
    "options": (
        lambda sdk: sdk.identify(
            GALLERY, encode_photo(BOB, 1), top_k=2, fpir=0.05, rerank=False, box=(40, 30, 95, 120)
        ),
        build_identify_request(
            encode_photo(BOB, 1), top_k=2, fpir=0.05, rerank=False, box="40, 30,95,120"
        ),
    ),
    "track": (
        lambda sdk: sdk.identify(GALLERY, [encode_photo(ANN), BLANK, encode_photo(ANN, 1)]),
        build_post_request(
            "galleries",
            GALLERY,
            "identify",
            files=[("image", frame) for frame in (encode_photo(ANN), BLANK, encode_photo(ANN, 1))],
        ),
    ),
    "every face": (
        lambda sdk: sdk.identify_all(GALLERY, TWO_FACE_IMAGE),
        build_post_request("galleries", GALLERY, "identify-all", files=[("image", TWO_FACE_IMAGE)]),
    ),
    "verify a pair": (
        lambda sdk: sdk.verify(encode_photo(ANN, 1), encode_photo(ANN), fmr=0.01),
        build_post_request(
            "verify",
            files=[("image", encode_photo(ANN, 1)), ("reference", encode_photo(ANN))],
            fmr=0.01,
        ),
    ),
    "verify a subject": (
        lambda sdk: sdk.verify(encode_photo(BOB), gallery=GALLERY, subject_id=UNSAFE_SUBJECT_ID),
        build_post_request(
            "verify",
            files=[("image", encode_photo(BOB))],
            gallery=GALLERY,
            subject_id=UNSAFE_SUBJECT_ID,
        ),
    ),
    "enroll": (
        lambda sdk: sdk.enroll(GALLERY, ANN, [encode_photo(ANN), BLANK], dry_run=True),
        build_post_request(
            "galleries",
            GALLERY,
            "subjects",
            ANN,
            "photos",
            files=[("image", encode_photo(ANN)), ("image", BLANK)],
            dry_run=True,
        ),
    ),
    "gallery": (lambda sdk: sdk.get_gallery(GALLERY), build_get_request("galleries", GALLERY)),
    "galleries": (lambda sdk: sdk.list_galleries(), build_get_request("galleries")),
    "subject": (
        lambda sdk: sdk.get_subject(GALLERY, UNSAFE_SUBJECT_ID),
        build_get_request("galleries", GALLERY, "subjects", UNSAFE_SUBJECT_ID),
    ),
    "subjects": (
        lambda sdk: build_page_json("subjects", sdk.list_subjects_page(GALLERY, page_size=2)),
        build_get_request("galleries", GALLERY, "subjects", page_size=2),
    ),
    "search": (
        lambda sdk: build_page_json("subjects", sdk.find_subjects_page(GALLERY, "onerror")),
        build_get_request("galleries", GALLERY, "subjects", query="onerror"),
    ),
    "reviews": (
        lambda sdk: build_page_json("reviews", sdk.list_reviews_page(GALLERY, state="confirmed")),
        build_get_request("galleries", GALLERY, "reviews", state="confirmed"),
    ),
    "summary": (
        lambda sdk: sdk.summarize_reviews(GALLERY),
        build_get_request("galleries", GALLERY, "review-summary"),
    ),
    "audit": (
        lambda sdk: build_page_json(
            "entries", sdk.query_audit_page(gallery=GALLERY, action="Enroll", page_size=2)
        ),
        build_get_request("audit", gallery=GALLERY, action="Enroll", page_size=2),
    ),
    "keys": (lambda sdk: sdk.list_keys(), build_get_request("keys")),
    "info": (lambda sdk: sdk.info(), build_get_request("info")),
}
ERROR_CASES = {
    "no face": (422, lambda sdk: sdk.identify(GALLERY, BLANK), build_identify_request(BLANK)),
    "no image": (422, lambda sdk: sdk.identify(GALLERY, b"text"), build_identify_request(b"text")),
    "invalid fpir": (
        400,
        lambda sdk: sdk.identify(GALLERY, encode_photo(ANN), fpir=2),
        build_identify_request(encode_photo(ANN), fpir=2),
    ),
    "invalid box": (
        400,
        lambda sdk: sdk.identify(GALLERY, encode_photo(ANN), box=[1]),
        build_identify_request(encode_photo(ANN), box="1"),
    ),
    "no gallery": (
        404,
        lambda sdk: sdk.get_gallery("none"),
        build_get_request("galleries", "none"),
    ),
    "no subject": (
        404,
        lambda sdk: sdk.get_subject(GALLERY, "x"),
        build_get_request("galleries", GALLERY, "subjects", "x"),
    ),
    "no review": (
        404,
        lambda sdk: sdk.get_review(GALLERY, 1),
        build_get_request("galleries", GALLERY, "reviews", 1),
    ),
    "exists": (
        409,
        lambda sdk: sdk.create_gallery(GALLERY),
        {"method": "POST", "path": "/v1/galleries", "json": {"name": GALLERY}},
    ),
}


@pytest.mark.parametrize("case", SUCCESS_CASES)
def test_results_are_equal_over_http_and_grpc(http_server, client, case, capsys):
    over_grpc, request = SUCCESS_CASES[case]
    print_json(over_grpc(client))
    assert http_server.request(**request).json() == json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("case", ERROR_CASES)
def test_errors_are_equal_over_http_and_grpc(http_server, client, case):
    status, over_grpc, request = ERROR_CASES[case]
    with pytest.raises(StandoffError) as caught:
        over_grpc(client)
    response = http_server.request(**request)
    assert response.status_code == status
    error_body = response.json()
    assert (error_body["reason"], error_body["message"]) == (caught.value.reason, str(caught.value))


def test_polarimetric_scores_are_equal_over_http_and_grpc(http_server, client):
    planes = [encode_image(load_photo(ANN)[..., 0] // divisor) for divisor in (1, 2, 3, 2)]
    box = {"modality": "polarimetric", "box": "42,28,95,124"}
    request = build_post_request(
        "galleries", GALLERY, "identify", files=[("plane", plane) for plane in planes], **box
    )
    expected = client.identify(
        GALLERY, Stokes.from_angles(*planes), **box | {"box": (42, 28, 95, 124)}
    )
    scores = [
        candidate["score"] for candidate in http_server.request(**request).json()["candidates"]
    ]
    assert scores == [candidate.score for candidate in expected.candidates]


def test_crops_and_tilt_are_equal_over_http_and_grpc(http_server, client):
    expected = client.identify(GALLERY, encode_photo(ANN), include_crops=True, include_tilt=True)
    result = http_server.request(
        **build_identify_request(encode_photo(ANN), include_crops=True, include_tilt=True)
    ).json()
    assert base64.b64decode(result["match"]["crop"], validate=True) == expected.match.crop
    assert result["tilt"] == expected.tilt.tolist()
    photo_request = build_get_request(
        "galleries", GALLERY, "subjects", ANN, "photos", expected.match.photo_id
    )
    assert http_server.request(**photo_request).content == expected.match.crop


def test_audit_entries_are_equal_over_http_and_grpc(http_server, client):
    name, secret = http_server.create_key("match")
    with http_server.server.connect(secret, purpose="é, a drill") as caller:
        caller.identify(GALLERY, encode_photo(ANN), camera="gate")
    purpose = {"Standoff-Purpose": "%C3%A9, a drill"}
    http_server.request(
        **build_identify_request(encode_photo(ANN), camera="gate"), key=secret, headers=purpose
    )
    per_entry_fields = dict.fromkeys(("sequence", "time", "request_id", "hash"))
    over_grpc, over_http = (
        vars(entry) | per_entry_fields for entry in client.query_audit(key=name)
    )
    assert over_grpc == over_http


def test_rate_limit_is_shared_between_http_and_grpc(http_server, client):
    with http_server.server.connect(
        secret := http_server.create_key("match", rate_limit=1e-6)[1]
    ) as caller:
        caller.get_gallery(GALLERY)
    response = http_server.request(**build_get_request("galleries", GALLERY), key=secret)
    assert (response.status_code, response.json()["reason"]) == (429, "RATE_LIMITED")


def test_http_writes_are_visible_over_grpc(http_server, client):
    subject = build_api_path("galleries", GALLERY, "subjects", "new")
    fields = {"metadata": '{"room": 7}', "expires_at": "2999-01-01T02:00:00+02:00"}
    http_server.request(
        "POST", subject + "/photos", files=[build_image_upload(ENROLLED[4])], data=fields
    )
    assert client.get_subject(GALLERY, "new").expires_at.isoformat() == "2999-01-01T00:00:00+00:00"
    http_server.request("PATCH", subject, json={"metadata": {"room": 8}})
    assert client.get_subject(GALLERY, "new").expires_at is not None
    http_server.request("PATCH", subject, json={"expires_at": None})
    changed = client.get_subject(GALLERY, "new")
    assert (changed.metadata, changed.expires_at) == ({"room": 8}, None)
    idempotency_header = {"Idempotency-Key": "0123456789abcdef"}
    statuses = [
        http_server.request("DELETE", subject, headers=headers).status_code
        for headers in (idempotency_header, idempotency_header, {})
    ]
    assert statuses == [204, 204, 404]
