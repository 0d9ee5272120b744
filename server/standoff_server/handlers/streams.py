"""IdentifyStream."""

import time
from collections import OrderedDict
from collections.abc import AsyncIterator

from standoff.v1 import standoff_pb2 as pb
from standoff_server.converters import validation
from standoff_server.handlers.search_steps import apply_audit_events, authorize_search_options
from standoff_server.jobs.streams import StreamTrack, identify_track_frame
from standoff_server.middleware.context import RequestContext
from standoff_server.store.store import Store
from standoff_server.workers.payloads import SerializedPayload

MAX_TRACKS = 256
TRACK_IDLE_TIMEOUT_SECONDS = 60.0
TrackKey = tuple[str, str]  # camera, track


class TrackCache[State]:
    """An LRU cache of one stream's track states, with an idle timeout."""

    def __init__(self) -> None:
        # Each state with its update time, least recently updated first.
        self._entries: OrderedDict[TrackKey, tuple[State, float]] = OrderedDict()

    def pop_state(self, track_key: TrackKey) -> State | None:
        """Remove and return a track's state, or None if it is new, timed out or evicted."""
        cutoff_time = time.monotonic() - TRACK_IDLE_TIMEOUT_SECONDS
        while self._entries and next(iter(self._entries.values()))[1] < cutoff_time:
            self._entries.popitem(last=False)
        state, _ = self._entries.pop(track_key, (None, 0))
        return state

    def put_state(self, track_key: TrackKey, state: State) -> None:
        """Store a track's state, evicting the oldest if there are more than `MAX_TRACKS`."""
        self._entries[track_key] = state, time.monotonic()
        if len(self._entries) > MAX_TRACKS:
            self._entries.popitem(last=False)


class StreamHandlers:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def identify_stream(
        self, requests: AsyncIterator[pb.IdentifyStreamRequest], context: RequestContext
    ) -> AsyncIterator[pb.IdentifyStreamResponse]:
        """Respond to each frame with the cumulative result of its track."""
        tracks = TrackCache[SerializedPayload[StreamTrack]]()
        async for request in requests:
            authorize_search_options(context, request.options)
            track_key = (
                validation.validate_length(request.camera, "camera"),
                validation.validate_length(request.track, "track"),
            )
            response, track_state, events = await context.run_job(
                identify_track_frame, request, tracks.pop_state(track_key), context.key.name
            )
            if track_state and not request.last:
                tracks.put_state(track_key, track_state)
            if events:
                audit_entry = context.create_audit_entry(request.camera)
                await apply_audit_events(context, self._store, events, audit_entry)
                await context.write_audit_entry(audit_entry)
            yield response
