"""Identify and IdentifyMany."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from standoff.v1 import standoff_pb2 as pb
from standoff_models.errors import InputError
from standoff_models.modalities import Modality
from standoff_server.converters import requests, responses, validation
from standoff_server.handlers.search_steps import (
    apply_audit_events,
    authorize_search_options,
    compute_images_per_job,
    prepare_frames,
)
from standoff_server.jobs import identification as identification_jobs
from standoff_server.jobs.audit_events import AuditEvents
from standoff_server.jobs.probes import ProbeFrames
from standoff_server.middleware.context import RequestContext
from standoff_server.middleware.fan_out import fan_out
from standoff_server.store.store import Store

# Only small requests are batched, since each waits for the rest. A full camera frame is larger.
_MAX_BATCHED_REQUEST_BYTES = 100_000


class IdentificationHandlers:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def identify(
        self, request: pb.IdentifyRequest, context: RequestContext
    ) -> pb.IdentifyResponse:
        """Search a gallery for one person, or for every face in one frame."""
        authorize_search_options(context, request.options)
        context.audit_entry.camera = validation.validate_length(request.camera, "camera")
        response, events = await _run_identify_jobs(request, context)
        await apply_audit_events(context, self._store, events, context.audit_entry)
        return response

    async def identify_many(
        self, request: pb.IdentifyManyRequest, context: RequestContext
    ) -> pb.IdentifyManyResponse:
        """Search a gallery for each probe. An unusable probe gets an error in its own position."""
        authorize_search_options(context, request.options)
        context.audit_entry.camera = validation.validate_length(request.camera, "camera")
        spec = requests.parse_search_spec(request, context.key.name)
        if len(request.probes) > validation.MAX_PROBES:
            raise InputError(
                f"probes must have at most {validation.MAX_PROBES} items, got {len(request.probes)}"
            )
        image_count = sum(len(probe.frames) for probe in request.probes)
        images_per_worker = max(1, math.ceil(image_count / context.worker_count))
        images_per_job = min(compute_images_per_job(context, image_count), images_per_worker)
        frame_groups, errors_by_index = [], {}
        for index, probe in enumerate(request.probes):
            try:
                frame_groups.append(
                    await prepare_frames(
                        context, request.gallery, spec.modality, probe.frames, images_per_job
                    )
                )
            except InputError as error:
                errors_by_index[index] = responses.build_probe_error(error)
        response, events = pb.IdentifyManyResponse(), AuditEvents()
        job = partial(identification_jobs.identify_probe_chunk, spec=spec, camera=request.camera)
        chunks = list(_split_into_chunks(frame_groups, images_per_job))
        async with fan_out(context, job, chunks) as chunk_outputs:
            async for chunk_response, chunk_events in chunk_outputs:
                events.merge_events(chunk_events)
                response.MergeFrom(chunk_response)
        for index, probe_error in errors_by_index.items():
            response.answers.insert(index, probe_error)
        await apply_audit_events(context, self._store, events, context.audit_entry)
        return response


async def _run_identify_jobs(
    request: pb.IdentifyRequest, context: RequestContext
) -> tuple[pb.IdentifyResponse, AuditEvents]:
    """Select and run the jobs for an Identify request."""
    images, body_images, camera = request.frames, request.body_frames, request.camera
    if request.every_face:
        if body_images:
            raise InputError(f"every_face requires no body_frames, got {len(body_images)}")
        if len(images) != 1:
            raise InputError(f"every_face requires one frame, got {len(images)}")
        spec = requests.parse_search_spec(request, context.key.name)
        return await context.run_job(
            identification_jobs.identify_all_faces, spec, images[0], camera
        )
    is_small = context.caller.request_bytes <= _MAX_BATCHED_REQUEST_BYTES
    if len(images) == 1 and not body_images and is_small:
        return await context.run_batched_job(
            identification_jobs.identify_request_batch, (request, context.key.name)
        )
    spec = requests.parse_search_spec(request, context.key.name)
    if body_images and spec.modality is Modality.BODY:
        raise InputError("body_frames requires modality face, thermal or polarimetric, got body")
    images_per_job = compute_images_per_job(context, len(images) + len(body_images))
    frames = await prepare_frames(context, request.gallery, spec.modality, images, images_per_job)
    body_frames = None
    if body_images:
        body_frames = await prepare_frames(
            context, request.gallery, Modality.BODY, body_images, images_per_job
        )
    return await context.run_job(
        identification_jobs.identify_person, spec, frames, body_frames, camera
    )


def _split_into_chunks(
    frame_groups: Sequence[ProbeFrames], images_per_job: int
) -> Iterator[list[ProbeFrames]]:
    """Yield consecutive runs of `frame_groups` with at most `images_per_job` images in total."""
    chunk: list[ProbeFrames] = []
    chunk_image_count = 0
    for frames in frame_groups:
        # Encoded frames are large, so they fill a whole job.
        image_count = len(frames.images) or images_per_job
        if chunk and chunk_image_count + image_count > images_per_job:
            yield chunk
            chunk, chunk_image_count = [], 0
        chunk.append(frames)
        chunk_image_count += image_count
    yield chunk
