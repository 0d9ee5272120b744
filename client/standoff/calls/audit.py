"""Calls that query and verify the audit log."""

from datetime import datetime

from standoff.calls.base import (
    BULK_TIMEOUT_MULTIPLIER,
    Page,
    UnaryCall,
    convert_argument_errors,
    encode_timestamp,
)
from standoff.results import AuditCheck, AuditEntry, AuditGallery
from standoff.v1 import standoff_pb2 as pb


def _parse_audit_page(response: pb.QueryAuditResponse) -> Page[list[AuditEntry]]:
    return [AuditEntry.from_proto(entry) for entry in response.entries], response.next_page_token


@convert_argument_errors()
def build_query_audit_call(
    *,
    gallery: str = "",
    subject_id: str = "",
    key: str = "",
    action: str = "",
    outcome: str = "",
    camera: str = "",
    since: datetime | None = None,
    until: datetime | None = None,
    pseudonym: str = "",
    partial_match: bool = False,
    gallery_generation: int = 0,
    newest_first: bool = False,
    page_token: int = 0,
    page_size: int = 0,
) -> UnaryCall[Page[list[AuditEntry]]]:
    """Build a QueryAudit call for one page."""
    request = pb.QueryAuditRequest(
        gallery=gallery,
        subject_id=subject_id,
        key=key,
        action=action,
        outcome=outcome,
        camera=camera,
        since=encode_timestamp(since),
        until=encode_timestamp(until),
        pseudonym=pseudonym,
        partial_match=partial_match,
        gallery_generation=gallery_generation,
        newest_first=newest_first,
        page_token=page_token,
        page_size=page_size,
    )
    return UnaryCall(request, _parse_audit_page, BULK_TIMEOUT_MULTIPLIER)


def build_verify_audit_call() -> UnaryCall[AuditCheck]:
    """Build a VerifyAudit call."""
    return UnaryCall(pb.VerifyAuditRequest(), AuditCheck.from_proto, BULK_TIMEOUT_MULTIPLIER)


def _parse_audit_galleries(response: pb.ListAuditGalleriesResponse) -> list[AuditGallery]:
    return [AuditGallery.from_proto(gallery) for gallery in response.galleries]


def build_list_audit_galleries_call() -> UnaryCall[list[AuditGallery]]:
    """Build a ListAuditGalleries call."""
    return UnaryCall(pb.ListAuditGalleriesRequest(), _parse_audit_galleries)
