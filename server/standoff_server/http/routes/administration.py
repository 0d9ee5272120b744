"""Routes for the server's status, API keys and the audit log."""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import Field

from standoff.calls import audit, keys, status
from standoff.results import AuditCheck, AuditEntry, AuditGallery, Info, Key, Status
from standoff_server.http.dispatch import create_router, describe_route, dispatch_call, serve_call
from standoff_server.http.parameters import (
    PagedEventFilters,
    PathName,
    StrictRequestModel,
)
from standoff_server.http.serialization import build_json_response

router = create_router("Administration")


@dataclass(frozen=True)
class AuditPage:
    entries: list[AuditEntry]
    next_page_token: int


@dataclass(frozen=True)
class KeySecret:
    secret: str


class AuditFilters(PagedEventFilters):
    gallery: str = ""
    key: str = ""
    action: str = ""
    outcome: str = ""
    pseudonym: str = ""
    partial_match: bool = Field(False, description="Match text as substrings, ignoring case.")
    gallery_generation: int = Field(0, ge=0, lt=2**63, description="From `/audit/galleries`.")
    newest_first: bool = False


class CreateKeyBody(StrictRequestModel):
    name: str
    roles: list[str] = Field(description="Any of admin, enroll, match, review, audit and export.")
    galleries: list[str] = Field(
        [], description="Where the roles apply. Empty means all galleries."
    )
    rate_limit: float = Field(0, description="Calls per second on each replica. 0 is unlimited.")


@router.get("/info", name="info", **describe_route("GetInfo", Info))
async def get_info(request: Request) -> Response:
    """Get the devices, models and calibrations in use. Requires any key."""
    return await serve_call(request, status.build_get_info_call())


@router.get("/status", name="status", **describe_route("GetStatus", Status))
async def get_status(request: Request) -> Response:
    """Get this replica's load, and the cameras' states. Requires any key."""
    return await serve_call(request, status.build_get_status_call())


@router.delete("/galleries/{gallery}/cameras/{camera}", **describe_route("RemoveCamera", None))
async def remove_camera(request: Request, gallery: PathName, camera: PathName) -> Response:
    """Remove a camera from the status until it reports again. Requires the admin role."""
    return await serve_call(request, status.build_remove_camera_call(gallery, camera))


@router.get("/keys", **describe_route("ListKeys", list[Key]))
async def list_keys(request: Request) -> Response:
    """List the API keys, without their secrets. Requires the admin role for all galleries."""
    return await serve_call(request, keys.build_list_keys_call())


@router.post("/keys", **describe_route("CreateKey", KeySecret, HTTPStatus.CREATED))
async def create_key(request: Request, body: CreateKeyBody) -> Response:
    """Create an API key and return its secret, once. Requires the admin role for all galleries."""
    call = keys.build_create_key_call(
        body.name, body.roles, galleries=body.galleries, rate_limit=body.rate_limit
    )
    return build_json_response(KeySecret(await dispatch_call(request, call)), HTTPStatus.CREATED)


@router.delete("/keys/{name}", **describe_route("RevokeKey", None))
async def revoke_key(request: Request, name: PathName) -> Response:
    """Revoke an API key and its sessions. Requires the admin role for all galleries."""
    return await serve_call(request, keys.build_revoke_key_call(name))


@router.get("/audit", **describe_route("QueryAudit", AuditPage))
async def query_audit(request: Request, filters: Annotated[AuditFilters, Query()]) -> Response:
    """Query one page of the audit log. `subject_id` needs `gallery`. Requires the audit role."""
    call = audit.build_query_audit_call(**dict(filters))
    return build_json_response(AuditPage(*await dispatch_call(request, call)))


@router.get("/audit/galleries", **describe_route("ListAuditGalleries", list[AuditGallery]))
async def list_audit_galleries(request: Request) -> Response:
    """List the galleries in the audit log, including deleted ones. Requires the audit role."""
    return await serve_call(request, audit.build_list_audit_galleries_call())


@router.get("/audit/verify", **describe_route("VerifyAudit", AuditCheck))
async def verify_audit(request: Request) -> Response:
    """Verify the audit log's hash chain. Requires the audit role for all galleries."""
    return await serve_call(request, audit.build_verify_audit_call())
