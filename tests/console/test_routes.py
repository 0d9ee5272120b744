"""Authorization and OpenAPI conformance of every HTTP route."""

import json
import re
from urllib.parse import quote

import jsonschema
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from standoff import Frame
from standoff_models.packs.roles import Role
from standoff_server.http.application import build_api
from standoff_server.services.api_keys import ROLES
from tests.console.support import (
    build_image_upload,
    create_review,
    populate_gallery,
    report_camera,
    run_http_server,
)
from tests.support import ENROLLED, load_photo, make_body_image, make_unit_vectors

OPENAPI_DOCUMENT = build_api().openapi()
ROUTES = {
    operation["operationId"]: (method.upper(), path, operation)
    for path, methods in OPENAPI_DOCUMENT["paths"].items()
    for method, operation in methods.items()
}
ANYONE, ANY_KEY = "anyone", "any key"
ROUTES_BY_ROLE = {
    ANYONE: "get_session sign_out",
    ANY_KEY: "info status list_galleries get_gallery sign_in",
    "admin": "create_gallery update_gallery delete_gallery list_keys create_key revoke_key "
    "remove_camera",
    "enroll": "list_subjects get_subject update_subject delete_subject enroll get_photo "
    "delete_photo list_flagged_photos rename_subject merge_subjects",
    "match": "identify identify_all verify detect",
    "enroll match": "render_preview",
    "review": "list_reviews summarize_reviews get_review confirm_review reject_review "
    "list_all_reviews summarize_all_reviews list_sightings export_sightings",
    "audit": "query_audit verify_audit list_audit_galleries",
}
ROLE_BY_ROUTE = {route: role for role, routes in ROUTES_BY_ROLE.items() for route in routes.split()}
UNSCOPED_ROUTES = {
    "info",
    "status",
    "list_galleries",
    "sign_in",
    "get_session",
    "sign_out",
    "detect",
    "render_preview",
    "list_all_reviews",
    "summarize_all_reviews",
    "list_audit_galleries",
}
ANN = ENROLLED[0]


@pytest.fixture(scope="module")
def dedicated_server(pipeline, tmp_path_factory):
    """Yield a dedicated server, since generated requests create and delete arbitrary resources."""
    with run_http_server(pipeline, tmp_path_factory.mktemp("routes")) as http_server:
        yield http_server


def create_path_resources(http_server, gallery):
    http_server.client.create_gallery(gallery)
    populate_gallery(http_server.client, gallery, subject_count=1)
    review = create_review(http_server.client, gallery, ANN)
    http_server.client.import_templates(gallery, ["other"], make_unit_vectors(1))
    report_camera(http_server, gallery, "gate", "down")
    return {
        "camera": "gate",
        "gallery": gallery,
        "subject_id": ANN,
        "photo_id": review.photo_id,
        "review_id": review.id,
        "name": http_server.create_key("export")[0],
    }


def attach_components(schema):
    """Return `schema` with the components that it refers to, directly or not."""
    components, pending_schemas = {}, [schema]
    while pending_schemas:
        for name in re.findall(r"#/components/schemas/([\w.-]+)", str(pending_schemas.pop())):
            if name not in components:
                components[name] = OPENAPI_DOCUMENT["components"]["schemas"][name]
                pending_schemas.append(components[name])
    return schema | {"components": {"schemas": components}}


def assert_matches_openapi(route, response):
    documented = ROUTES[route][2]["responses"]
    status = str(response.status_code)
    assert response.status_code < 500, response.text
    content = (documented.get(status) or documented[f"{status[0]}XX"]).get("content")
    if content is None:
        assert not response.content
    elif not is_file_schema(
        schema := content[response.headers["content-type"].split(";")[0]]["schema"]
    ):
        jsonschema.Draft202012Validator(attach_components(schema)).validate(response.json())


def build_valid_request(route, names):
    method, path, _ = ROUTES[route]
    subject = {"gallery": names["gallery"], "subject_id": ANN}
    bodies = {
        "create_gallery": {"json": {"name": names["gallery"] + "-new"}},
        "update_gallery": {"json": {"default_fpir": 0.02}},
        "update_subject": {"json": {"metadata": {"room": 7}}},
        "create_key": {"json": {"name": names["name"] + "-new", "roles": ["match"]}},
        "enroll": {"files": [build_image_upload(ANN, 1)]},
        "identify": {"files": [build_image_upload(ANN)]},
        "identify_all": {"files": [build_image_upload(ANN)]},
        "detect": {"files": [build_image_upload(ANN)]},
        "render_preview": {"files": [build_image_upload(ANN)]},
        "rename_subject": {"json": {"new_subject_id": "renamed"}},
        "merge_subjects": {"json": {"into_subject_id": "other"}},
        "verify": {"files": [build_image_upload(ANN)], "data": subject},
        "query_audit": {"params": subject},
    }
    return {"method": method, "path": path.format(**names), **bodies.get(route, {})}


@pytest.fixture(scope="module")
def secrets_by_role(dedicated_server):
    return {role: dedicated_server.create_key(role)[1] for role in ROLES}


@pytest.mark.parametrize("route", ROUTES)
def test_route_authorizes_only_its_required_role(dedicated_server, secrets_by_role, route):
    required_role, request = (
        ROLE_BY_ROUTE[route],
        build_valid_request(route, create_path_resources(dedicated_server, route)),
    )

    def request_status(key):
        dedicated_server.http.cookies.clear()
        response = dedicated_server.request(**request, key=key)
        assert_matches_openapi(route, response)
        return response.status_code

    allowed_roles = [
        role
        for role in ROLES
        if required_role in (ANY_KEY, ANYONE) or role in required_role.split()
    ]
    for role in set(ROLES) - {*allowed_roles, "admin"}:
        assert request_status(secrets_by_role[role]) == 403, role
    if required_role != ANYONE:
        assert request_status(None) == request_status("so_0123456789abcdef_wrong") == 401
    if route not in UNSCOPED_ROUTES:
        assert (
            request_status(dedicated_server.create_key("admin", galleries=["elsewhere"])[1]) == 403
        )
    for role in allowed_roles:
        assert request_status(secrets_by_role[role]) in (200, 201, 204), role
    if "admin" not in allowed_roles:  # The resource may now be deleted or decided.
        assert request_status(secrets_by_role["admin"]) in (200, 404, 409)


def build_strategy(schema, existing_values=()):
    """Return a strategy that mixes `existing_values` with valid and invalid values for `schema`."""
    valid_values = from_schema(attach_components(schema), codec="utf-8")
    invalid_values = st.sampled_from(
        [-1, 2**64, 1e308, "", "\0", "nan", "0001-01-01T00:00:00+14:00", [[]]]
    )
    return st.one_of(*map(st.just, existing_values), valid_values, valid_values, invalid_values)


def format_value(value):
    return value if isinstance(value, str) else json.dumps(value)


@pytest.fixture(scope="module")
def loaded_body_models(dedicated_server, pipeline):
    """Fetch and load the body models, which can take longer than one request's timeout."""
    for role in (Role.BODY_DETECTOR, Role.BODY_ENCODER):
        pipeline.registry.resolve_weights(pipeline.registry.entries[role])
    with dedicated_server.server.connect(timeout=1200) as client:
        client.detect(load_photo(ANN), modality="body")
        client.detect(
            Frame(make_body_image(0), (0, 0, 64, 128)), modality="body", include_templates=True
        )


def is_file_schema(schema):
    return schema.get("items", schema).get("format") == "binary"


@pytest.mark.parametrize("route", ROUTES)
def test_responses_to_generated_requests_match_openapi(dedicated_server, route, request):
    method, path, operation = ROUTES[route]
    if "modality" in str(operation.get("requestBody")):
        request.getfixturevalue("loaded_body_models")
    names = create_path_resources(dedicated_server, f"generated {route}")
    strategies_by_location = {"path": {}, "query": {}}
    for parameter in operation.get("parameters", []):
        name, schema = parameter["name"], parameter["schema"]
        strategies_by_location[parameter["in"]][name] = build_strategy(
            schema, [names[name]] if name in names else []
        )
    content = operation.get("requestBody", {}).get("content", {})
    bodies, files = st.none(), st.none()
    if list(content) == ["application/json"]:
        bodies = build_strategy(content["application/json"]["schema"])
    elif content:
        fields = content["multipart/form-data"]["schema"]["properties"]
        texts = {
            name: build_strategy(field_schema)
            for name, field_schema in fields.items()
            if not is_file_schema(field_schema)
        }
        bodies = st.fixed_dictionaries({}, optional=texts)
        strategies_by_location["query"] = {}  # The same fields, which may be given only once.
        extra_files = st.tuples(
            st.sampled_from([name for name in fields if name not in texts]),
            st.tuples(st.just("file"), st.binary() | st.just(build_image_upload(ANN)[1][1])),
        )
        files = st.lists(extra_files, max_size=2).map(
            lambda extras: [build_image_upload(ANN), *extras]
        )

    @settings(max_examples=25, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(
        st.just(names) | st.fixed_dictionaries(strategies_by_location["path"]),
        st.fixed_dictionaries({}, optional=strategies_by_location["query"]),
        bodies,
        files,
    )
    def check_request(segments, query, body, uploads):
        quoted_segments = {
            name: quote(format_value(value), safe="") for name, value in segments.items()
        }
        request_path = path.format(
            **{name: text if text.strip(".") else "x" for name, text in quoted_segments.items()}
        )
        options = {"json": body}
        if uploads:
            options = {
                "files": uploads,
                "data": {name: format_value(value) for name, value in body.items()},
            }
        params = {name: format_value(value) for name, value in query.items() if value is not None}
        assert_matches_openapi(
            route, dedicated_server.request(method, request_path, params=params, **options)
        )

    check_request()


def test_openapi_document_requires_no_api_key(dedicated_server):
    assert dedicated_server.request("GET", "/openapi.json", key=None).json() == OPENAPI_DOCUMENT


def test_openapi_document_gives_file_types_for_every_upload():
    for route in ("identify", "identify_all", "verify", "enroll", "detect", "render_preview"):
        content = ROUTES[route][2]["requestBody"]["content"]
        form, document, raw = (media["schema"] for media in content.values())
        assert is_file_schema(form["properties"]["image"]) and is_file_schema(raw)
        assert "'byte'" in str(document["properties"]["image"]) and "binary" not in str(document)
        assert "$ref" not in str(content)
