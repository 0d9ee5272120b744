"""Verify."""

from standoff.v1 import standoff_pb2 as pb
from standoff_models.errors import InputError
from standoff_server.converters import requests, validation
from standoff_server.converters.specs import SearchOptions, SearchSpec
from standoff_server.handlers.search_steps import (
    apply_audit_events,
    compute_images_per_job,
    prepare_frames,
)
from standoff_server.jobs.verification import verify_reference_image, verify_subject
from standoff_server.middleware.context import RequestContext
from standoff_server.store.store import Store


class VerificationHandlers:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def verify(self, request: pb.VerifyRequest, context: RequestContext) -> pb.VerifyResponse:
        """Compare a probe with a reference image, or with one enrolled subject."""
        has_reference = request.HasField("reference")
        if has_reference == bool(request.gallery or request.subject_id):
            raise InputError(
                "expected either reference, or gallery and subject_id; "
                f"got {'both' if has_reference else 'neither'}"
            )
        context.audit_entry.camera = validation.validate_length(request.camera, "camera")
        options = SearchOptions(
            candidate_count=1,
            target_fpir=requests.parse_error_rate(request, "fmr"),
            rerank_rule=requests.parse_rerank_rule(request.rerank),
            key_name=context.key.name,
        )
        spec = SearchSpec(request.gallery, requests.parse_modality(request.modality), options)
        images_per_job = compute_images_per_job(context, len(request.frames))
        frames = await prepare_frames(
            context, request.gallery, spec.modality, request.frames, images_per_job
        )
        if has_reference:
            response, events = await context.run_job(
                verify_reference_image, spec, frames, request.reference, request.camera
            )
        else:
            response, events = await context.run_job(
                verify_subject, spec, frames, request.subject_id, request.camera
            )
        await apply_audit_events(context, self._store, events, context.audit_entry)
        return response
