"""What a Watch stream writes: audit entries, matches, and the camera's state."""

import asyncio
import math
import time
from dataclasses import dataclass, field

from standoff.v1 import watch_pb2
from standoff_models.matching.searches import MatchDecision
from standoff_server.converters.watch import WatchSpec, parse_camera_state
from standoff_server.jobs.watch import TrackingOutput, build_span
from standoff_server.middleware.context import RequestContext
from standoff_server.services.audit_events import fill_audit_entry, finish_sighting, store_matches
from standoff_server.services.cameras import record_camera_state
from standoff_server.store.audit import PendingAuditEntry
from standoff_server.store.store import Store

_STATE_WRITE_SECONDS = 10.0  # between writes of an unchanged camera state
_STREAM_ENDED_DETAIL = "the watcher disconnected"


@dataclass
class _OpenSighting:
    start: float
    end: float
    audited_galleries: set[str] = field(default_factory=set)
    match_ids: list[int] = field(default_factory=list)  # of its stored matches
    review_ids: dict[str, int] = field(default_factory=dict)  # by gallery name


class SightingRecorder:
    """Writes each sighting's audit entry in each gallery: at its match, or otherwise at its end."""

    def __init__(self, context: RequestContext, store: Store, spec: WatchSpec) -> None:
        self._context, self._store, self._spec = context, store, spec
        self.clock_offset = 0.0  # from the stream's times to Unix time
        self._sightings: dict[str, _OpenSighting] = {}  # by id

    async def record_output(self, output: TrackingOutput, frame_time: float) -> None:
        """Write what must be durable before `output.response` is sent, and add its review ids."""
        response = output.response
        for face in response.faces:
            self._get_sighting(face.sighting, frame_time).end = frame_time
        for message in response.sightings:
            sighting = self._get_sighting(message.id, message.start)
            sighting.start, sighting.end = message.start, message.end
        await self._store_new_matches(output)
        entries = []
        for (sighting_id, gallery_name), events in output.events.items():
            entries.append(self._create_audit_entry(gallery_name))
            fill_audit_entry(entries[-1], events)
            self._sightings[sighting_id].audited_galleries.add(gallery_name)
        await asyncio.gather(*map(self._context.write_audit_entry, entries))
        for message in response.sightings:
            for match in message.matches:
                match.review_id = self._sightings[message.id].review_ids.get(match.gallery, 0)
        final_ids = [message.id for message in response.sightings if message.final]
        for sighting_id in (*response.merged, *final_ids):
            if ended := self._sightings.pop(sighting_id, None):
                await self._store_span(ended)

    async def record_interrupted_sightings(self) -> None:
        """Audit as undecided each open sighting that has no entry, and store the others' ends."""
        for sighting in self._sightings.values():
            for gallery_name in self._spec.gallery_names:
                if gallery_name not in sighting.audited_galleries:
                    audit_entry = self._create_audit_entry(gallery_name)
                    audit_entry.outcome = MatchDecision.UNDECIDED.value
                    self._context.enqueue_audit_entry(audit_entry)
        for sighting in self._sightings.values():
            await self._store_span(sighting)

    def _get_sighting(self, sighting_id: str, start: float) -> _OpenSighting:
        return self._sightings.setdefault(sighting_id, _OpenSighting(start, start))

    def _create_audit_entry(self, gallery_name: str) -> PendingAuditEntry:
        audit_entry = self._context.create_audit_entry(self._spec.camera)
        audit_entry.gallery = gallery_name
        return audit_entry

    async def _store_new_matches(self, output: TrackingOutput) -> None:
        matches = [
            (self._sightings[sighting_id], match)
            for (sighting_id, _), events in output.events.items()
            for match in events.matches
        ]
        if not matches:
            return
        match_ids = await self._context.run_in_thread(
            store_matches, self._store, [match for _, match in matches]
        )
        for (sighting, match), match_id in zip(matches, match_ids, strict=True):
            if match_id:
                sighting.match_ids.append(match_id)
            if match.gallery.review_seconds:
                sighting.review_ids[match.gallery.name] = match_id

    async def _store_span(self, sighting: _OpenSighting) -> None:
        span = build_span(self._spec, sighting.start, sighting.end, self.clock_offset)
        for match_id in sighting.match_ids:
            await self._context.run_in_thread(finish_sighting, self._store, match_id, span)


class CameraStateRecorder:
    """Stores the state that the watcher reports: when it changes, and periodically."""

    def __init__(self, context: RequestContext, store: Store, spec: WatchSpec) -> None:
        self._context, self._store, self._spec = context, store, spec
        self._state, self._write_time = "", -math.inf
        self._last_frame_at: float | None = None

    async def record_request(self, request: watch_pb2.WatchRequest) -> None:
        if request.WhichOneof("content"):
            self._last_frame_at = time.time()
        state = parse_camera_state(request)
        is_stale = time.monotonic() - self._write_time >= _STATE_WRITE_SECONDS
        if state and (state != self._state or is_stale):
            await self._write_state(state, request.state_detail)

    async def record_stream_end(self) -> None:
        if self._state not in ("", "down"):
            await self._write_state("down", _STREAM_ENDED_DETAIL)

    async def _write_state(self, state: str, detail: str) -> None:
        self._state, self._write_time = state, time.monotonic()
        await self._context.run_in_thread(
            record_camera_state,
            self._store,
            self._spec.gallery_names,
            self._spec.camera,
            state,
            detail,
            self._last_frame_at,
        )
