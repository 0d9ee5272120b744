"""QueryAudit, ListAuditGalleries and VerifyAudit."""

import re
from collections.abc import Collection

from standoff.v1 import standoff_pb2 as pb
from standoff_models.errors import InputError
from standoff_server.converters import requests, responses, validation
from standoff_server.errors import AuthorizationError
from standoff_server.middleware.authorization import authorize_key
from standoff_server.middleware.context import RequestContext
from standoff_server.services.subjects import SubjectService
from standoff_server.store.audit import AuditQuery, AuditRecord, generations
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.api_keys import ApiKeyRecord
from standoff_server.store.store import Store

_PSEUDONYM_PATTERN = re.compile("[0-9a-f]{16}")


def _build_audit_entry(record: AuditRecord, traced_pseudonyms: Collection[str]) -> pb.AuditEntry:
    fields = record.fields
    return pb.AuditEntry(
        sequence=record.sequence,
        time=responses.build_timestamp(fields.time),
        key=fields.key,
        action=fields.action,
        gallery=fields.gallery,
        purpose=fields.purpose,
        outcome=fields.outcome,
        camera=fields.camera or "",
        calls=fields.calls or 1,
        pseudonyms=record.pseudonyms,
        involved=[
            pb.Involved(how=involvement, pseudonyms=pseudonyms)
            for involvement, pseudonyms in record.involved.items()
            if involvement
        ],
        request_id=fields.request_id,
        hash=record.hash,
        detail=fields.detail or "",
        traced=[
            pb.Involved(how=involvement, pseudonyms=traced)
            for involvement, pseudonyms in record.involved.items()
            if involvement
            and (traced := [each for each in traced_pseudonyms if each in pseudonyms])
        ],
    )


class AuditHandlers:
    def __init__(self, store: Store, subject_service: SubjectService) -> None:
        self._store, self._subject_service = store, subject_service

    def _list_traced_pseudonyms(self, request: pb.QueryAuditRequest) -> list[str]:
        if request.subject_id and request.pseudonym:
            raise InputError("subject_id and pseudonym cannot both be given")
        if request.subject_id:
            subject_id = validation.validate_length(request.subject_id, "subject_id")
            return self._subject_service.find_pseudonyms(
                request.gallery, subject_id, partial_match=request.partial_match
            )
        pseudonym = request.pseudonym.strip().lower()
        if request.pseudonym and not _PSEUDONYM_PATTERN.fullmatch(pseudonym):
            raise InputError("pseudonym must be 16 hexadecimal digits")
        return [pseudonym] if pseudonym else []

    def _find_sequence_range(
        self, request: pb.QueryAuditRequest, key: ApiKeyRecord
    ) -> tuple[int, int | None]:
        """Return the range of the requested generation. A limited key has only the latest one."""
        if request.gallery_generation and not request.gallery:
            raise InputError("gallery_generation requires gallery")
        if not (key.galleries or request.gallery_generation):
            return 0, None
        generation = (
            None if key.galleries else requests.parse_page_token(request.gallery_generation)
        )
        first, end = generations.find_sequence_range(self._store.audit, request.gallery, generation)
        if key.galleries and request.gallery_generation not in (0, first):
            raise AuthorizationError(f"key {key.name!r} is limited to other galleries")
        return first, end

    def query_audit(
        self, request: pb.QueryAuditRequest, context: RequestContext
    ) -> pb.QueryAuditResponse:
        """Return a page of audit entries. A key limited to some galleries must specify one."""
        authorize_key(context.key, "audit", requires_all_galleries=not request.gallery)
        pseudonyms = self._list_traced_pseudonyms(request)
        first_sequence, end_sequence = self._find_sequence_range(request, context.key)
        query = AuditQuery(
            gallery=request.gallery,
            key=request.key,
            action=request.action,
            outcome=request.outcome,
            camera=request.camera,
            partial_match=request.partial_match,
            pseudonyms=pseudonyms,
            first_sequence=first_sequence,
            end_sequence=end_sequence,
            since=requests.parse_timestamp(request, "since"),
            until=requests.parse_timestamp(request, "until"),
            after=requests.parse_page_token(request.page_token),
            newest_first=request.newest_first,
            size=requests.parse_page_size(request.page_size),
        )
        records, next_page_token = self._store.audit.query_page(query)
        return pb.QueryAuditResponse(
            entries=[_build_audit_entry(record, pseudonyms) for record in records],
            next_page_token=next_page_token,
        )

    def list_audit_galleries(
        self, request: pb.ListAuditGalleriesRequest, context: RequestContext
    ) -> pb.ListAuditGalleriesResponse:
        """List every generation of every gallery, or for a limited key its current galleries."""
        key, store = context.key, self._store
        live_names = [gallery.name for gallery in galleries.list_galleries(store.database.lookups)]
        return pb.ListAuditGalleriesResponse(
            galleries=[
                pb.AuditGallery(
                    name=generation.name,
                    generation=generation.first_sequence,
                    created_at=responses.build_timestamp(generation.created_at),
                    deleted=generation.deleted,
                    deleted_at=responses.build_timestamp(generation.deleted_at),
                )
                for generation in generations.list_generations(store.audit, live_names)
                if key.can_access(generation.name) and not (key.galleries and generation.deleted)
            ]
        )

    def verify_audit(
        self, request: pb.VerifyAuditRequest, context: RequestContext
    ) -> pb.VerifyAuditResponse:
        """Verify the audit log's hash chain."""
        return pb.VerifyAuditResponse(**vars(self._store.verify_audit()))
