import grpc
import pytest

from standoff import (
    PermissionDeniedError,
    ResourceExhaustedError,
    Tls,
    TrackFrame,
    UnauthenticatedError,
    UnavailableError,
)
from standoff.v1 import standoff_pb2 as pb
from standoff.v1.standoff_pb2_grpc import StandoffServiceStub
from standoff_server.services.api_keys import ROLES
from tests.support import (
    ENROLLED,
    assert_raises_reason,
    load_photo,
    read_all_files,
    run_server,
    write_self_signed_certificate,
)

METHODS = pb.DESCRIPTOR.services_by_name["StandoffService"].methods_by_name
METHODS_BY_ROLE = {
    "any": "GetInfo GetGallery ListGalleries",
    "admin": "CreateGallery UpdateGallery DeleteGallery CreateKey ListKeys RevokeKey",
    "enroll": "Enroll GetSubject ListSubjects UpdateSubject DeletePhoto DeleteSubject "
    "ImportTemplates ListFlaggedPhotos RenameSubject MergeSubjects RenderPreview",
    "export": "ExportTemplates",
    "match": "Identify IdentifyMany Verify IdentifyStream Detect RenderPreview",
    "audit": "QueryAudit ListAuditGalleries VerifyAudit",
}
FACE = load_photo(ENROLLED[0])


@pytest.fixture(scope="module")
def keys(client):
    role_keys = {role: client.create_key(f"only-{role}", [role]) for role in ROLES}
    return role_keys | {
        "other-gallery": client.create_key("other-gallery", ["admin"], galleries=["other"])
    }


def get_auth_status(server, method_name, key):
    request = METHODS[method_name].input_type._concrete_class()
    if hasattr(request, "gallery"):
        request.gallery = "guarded"
    metadata = [] if key is None else [("authorization", f"Bearer {key}")]
    with grpc.insecure_channel(server.address) as channel:
        method = getattr(StandoffServiceStub(channel), method_name)
        try:
            if METHODS[method_name].client_streaming:
                list(method(iter([request]), metadata=metadata))
            else:
                method(request, metadata=metadata)
        except grpc.RpcError as error:
            # The request is empty, so these codes mean that it reached the handler.
            if error.code().name not in ("INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS"):
                return error.code().name
    return "authorized"


@pytest.mark.parametrize("method_name", METHODS)
def test_every_rpc_enforces_authentication_and_roles(server, keys, method_name):
    invalid_keys = {"none": None, "wrong": "guess", "altered": keys["admin"][:-2] + "!!"}
    expected = dict.fromkeys(invalid_keys, "UNAUTHENTICATED") | dict.fromkeys(
        keys, "PERMISSION_DENIED"
    )
    expected |= {
        role: "authorized"
        for role in ROLES
        if role == "admin"
        or method_name in f"{METHODS_BY_ROLE.get(role, '')} {METHODS_BY_ROLE['any']}".split()
    }
    if method_name in ("GetInfo", "ListGalleries", "ListAuditGalleries", "Detect", "RenderPreview"):
        expected["other-gallery"] = "authorized"
    assert {
        label: get_auth_status(server, method_name, key)
        for label, key in (invalid_keys | keys).items()
    } == expected


def test_gallery_scoped_key_sees_only_its_galleries(server, keys):
    with server.connect(keys["other-gallery"]) as client:
        assert client.list_galleries() == []
        with assert_raises_reason(PermissionDeniedError):
            client.query_audit()


def test_include_crops_requires_export_role(server, keys):
    with server.connect(keys["match"]) as client:
        assert client.identify("staff", FACE).match
        with assert_raises_reason(PermissionDeniedError, match="export"):
            client.identify("staff", FACE, include_crops=True)


def test_keys_are_stored_hashed_and_revocation_ends_stream(empty_server):
    secret = empty_server.client.create_key("camera", ["match"])
    assert secret[-30:].encode() not in read_all_files(empty_server.settings.data)
    with empty_server.connect(secret) as camera_client:
        updates = camera_client.identify_stream("g", [TrackFrame("c", "t", FACE)] * 2)
        assert next(updates).result.decision == "unknown"
        empty_server.client.revoke_key("camera")
        with assert_raises_reason(UnauthenticatedError):
            next(updates)
        with assert_raises_reason(UnauthenticatedError):
            camera_client.info()


def test_rate_limit_rejects_excess_requests(server):
    with server.connect(server.client.create_key("slow", ["match"], rate_limit=0.001)) as client:
        client.info()
        with assert_raises_reason(ResourceExhaustedError, "RATE_LIMITED"):
            client.info()


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_accepts_only_trusted_certificates(pipeline, tmp_path, mutual, monkeypatch):
    monkeypatch.setattr("standoff.connection._UNAVAILABLE_RETRY_SECONDS", 0)
    server_pair, trusted_pair, untrusted_pair = (
        write_self_signed_certificate(tmp_path, name) for name in ("server", "camera", "other")
    )
    tls_settings = {
        "tls_cert": server_pair[0],
        "tls_key": server_pair[1],
        "tls_client_ca": trusted_pair[0] if mutual else None,
    }
    with run_server(pipeline, tmp_path / "data", **tls_settings) as server:
        with server.connect(
            tls=Tls(server_pair[0], *trusted_pair) if mutual else Tls(server_pair[0])
        ) as client:
            assert client.list_galleries() == []
        for tls in [False, Tls(untrusted_pair[0])] + [
            Tls(server_pair[0]),
            Tls(server_pair[0], *untrusted_pair),
        ] * mutual:
            with server.connect(tls=tls) as client, assert_raises_reason(UnavailableError):
                client.list_galleries()
