"""Steps that the identification, verification and streaming handlers share."""

from collections.abc import Sequence
from functools import partial

from standoff.v1 import standoff_pb2 as pb
from standoff_models.errors import InputError
from standoff_models.matching.searches import MAX_FRAMES
from standoff_models.modalities import Modality
from standoff_server.jobs.audit_events import AuditEvents
from standoff_server.jobs.probes import ProbeFrames, encode_frame_chunk
from standoff_server.middleware.authorization import authorize_key
from standoff_server.middleware.context import RequestContext
from standoff_server.middleware.fan_out import fan_out
from standoff_server.services.audit_events import fill_audit_entry, store_matches
from standoff_server.store.audit import PendingAuditEntry
from standoff_server.store.store import Store

# Jobs are not preempted, and their images are copied to the worker, so both limits are small.
_MAX_JOB_IMAGES = 8
_MAX_JOB_BYTES = 8 * 2**20


def authorize_search_options(context: RequestContext, options: pb.SearchOptions) -> None:
    """Require the export role if `options` asks for crops."""
    if options.include_crops:
        authorize_key(context.key, "export")


def compute_images_per_job(context: RequestContext, image_count: int) -> int:
    """Return the images per job, bounded by `_MAX_JOB_IMAGES` and `_MAX_JOB_BYTES`."""
    request_bytes = max(context.caller.request_bytes, 1)
    return max(1, min(_MAX_JOB_IMAGES, _MAX_JOB_BYTES * image_count // request_bytes))


async def prepare_frames(
    context: RequestContext,
    gallery_name: str,
    modality: Modality,
    images: Sequence[pb.Image],
    images_per_job: int,
) -> ProbeFrames:
    """Return one probe's frames, first encoding them on all workers if they exceed one job."""
    if len(images) > MAX_FRAMES:
        raise InputError(f"a probe must have at most {MAX_FRAMES} frames, got {len(images)}")
    if len(images) <= images_per_job:
        return ProbeFrames(list(images))
    chunks = [
        list(images[start : start + images_per_job])
        for start in range(0, len(images), images_per_job)
    ]
    job = partial(encode_frame_chunk, gallery_name=gallery_name, modality=modality)
    async with fan_out(context, job, chunks) as encoded_chunks:
        return ProbeFrames(encoded_chunks=[chunk async for chunk in encoded_chunks])


async def apply_audit_events(
    context: RequestContext, store: Store, events: AuditEvents, audit_entry: PendingAuditEntry
) -> None:
    """Store the matches in `events` for review, then fill in `audit_entry`."""
    if events.matches:
        await context.run_in_thread(store_matches, store, events.matches)
    fill_audit_entry(audit_entry, events)
