"""The iterators behind `client.watch`, which merge the sightings of one thread per camera."""

import asyncio
import logging
import os
import queue
import threading
import weakref
from collections.abc import AsyncIterable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from standoff.cameras.readers import name_sources
from standoff.cameras.settings import CameraSettings, build_annotation_path
from standoff.cameras.sightings import CameraStatus, Gap, HealthEvent, Sighting
from standoff.cameras.sources import Source
from standoff.cameras.stream import CameraEvent, CameraStream
from standoff.connection import Connection
from standoff.errors import StandoffError

_logger = logging.getLogger("standoff.cameras")
_MAX_QUEUED_EVENTS = 1024  # When the queue is full, files block and live sources drop frames.


@dataclass(frozen=True)
class StreamEnded:
    """The last event of a stream, with the error that ended it, if any."""

    stream: CameraStream
    error: Exception | None


class CameraThreads:
    """Runs each camera's stream in a thread, and merges their events into one queue.

    The threads hold no reference to an iterator, so garbage-collecting it can cancel them.
    """

    def __init__(self, notify_consumer: Callable[[], object] = lambda: None) -> None:
        # None only wakes the consumer.
        self.events = queue.Queue[CameraEvent | StreamEnded | None](_MAX_QUEUED_EVENTS)
        self.cancelled = False
        self._notify_consumer = notify_consumer
        self._threads: dict[CameraStream, threading.Thread] = {}

    def start_stream(self, stream: CameraStream) -> None:
        thread = threading.Thread(
            target=self._run_stream, args=(stream,), name="standoff-watch", daemon=True
        )
        running = {item: other for item, other in self._threads.items() if other.is_alive()}
        self._threads = running | {stream: thread}
        thread.start()

    def _run_stream(self, stream: CameraStream) -> None:
        try:
            stream.run()
        except Exception as error:
            self.emit_event(StreamEnded(stream, error))
        else:
            self.emit_event(StreamEnded(stream, None))

    def emit_event(self, event: CameraEvent | StreamEnded) -> None:
        """Queue `event`, blocking while the queue is full unless cancelled."""
        while not self.cancelled:
            with suppress(queue.Full):
                self.events.put(event, timeout=0.2)
                self._notify_consumer()
                return

    def cancel(self) -> None:
        self.cancelled = True
        for stream in self._threads:
            stream.cancel()
        with suppress(queue.Full):
            self.events.put_nowait(None)
        self._notify_consumer()

    def join(self) -> None:
        for thread in self._threads.values():
            thread.join()


class _BaseWatch:
    def __init__(
        self,
        connection: Connection,
        gallery: str | Sequence[str],
        source: Source | Sequence[Source] | AsyncIterable[Any],
        *,
        camera: str | Sequence[str] | None = None,
        annotate: str | os.PathLike[str] | None = None,
        on_gap: Callable[[Gap], object] | None = None,
        on_health: Callable[[HealthEvent], object] | None = None,
        **settings: Any,
    ) -> None:
        """Validate the arguments and start one thread per camera. See `Client.watch`."""
        sources = name_sources(self._adapt_source(source), camera)
        galleries = [gallery] if isinstance(gallery, str) else gallery
        is_alone = len(sources) == 1
        self._threads = CameraThreads(self._create_notifier())
        self._streams: list[CameraStream] = []
        for name, item in sources.items():
            path = build_annotation_path(annotate, name) if annotate and not is_alone else annotate
            camera_settings = CameraSettings(name, item, galleries, annotate=path, **settings)
            self._streams.append(
                camera_settings.create_stream(connection, self._threads.emit_event, is_alone)
            )
        self.cameras: list[CameraStatus] = [stream.status for stream in self._streams]
        self._running_count, self._on_gap, self._on_health = len(sources), on_gap, on_health
        self._first_error: Exception | None = None
        weakref.finalize(self, self._threads.cancel)
        for stream in self._streams:
            self._threads.start_stream(stream)

    def _adapt_source(self, source: Any) -> Any:
        return source

    def _create_notifier(self) -> Callable[[], object]:
        return lambda: None

    def stop(self) -> None:
        """Stop reading frames. Open sightings are yielded as final, and then iteration ends."""
        for stream in self._streams:
            stream.stop()

    def _get_next_sighting(self, wait: bool) -> Sighting | None:
        """Return the next sighting, or None at the end.

        A camera's error is raised only after all other cameras have ended.
        """
        while self._running_count and not self._threads.cancelled:
            event = self._threads.events.get(wait)
            if isinstance(event, Sighting):
                return event
            if isinstance(event, Gap) and self._on_gap:
                self._on_gap(event)
            elif isinstance(event, HealthEvent) and self._on_health:
                self._on_health(event)
            elif isinstance(event, StreamEnded):
                self._running_count -= 1
                self._first_error = self._first_error or event.error
                if event.error and len(self._streams) > 1:
                    _logger.error("%s: stream failed: %s", event.stream.status.name, event.error)
        error, self._first_error = self._first_error, None
        if error and not self._threads.cancelled:
            raise error
        return None


class Watch(_BaseWatch):
    """An iterator of sightings. `cameras` holds each camera's `CameraStatus`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Sighting:
        if sighting := self._get_next_sighting(wait=True):
            return sighting
        raise StopIteration

    def close(self) -> None:
        """Cancel all streams immediately, without yielding the open sightings."""
        self._threads.cancel()
        self._threads.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _iterate_from_thread(
    items: AsyncIterable[Any], loop: asyncio.AbstractEventLoop
) -> Iterator[Any]:
    """Iterate over `items`, which belongs to the event loop `loop`, from another thread."""
    iterator, sentinel = aiter(items), object()

    async def get_next_item() -> Any:
        return await anext(iterator, sentinel)

    while (
        item := asyncio.run_coroutine_threadsafe(get_next_item(), loop).result()
    ) is not sentinel:
        yield item


class AsyncWatch(_BaseWatch):
    """The asyncio counterpart of `Watch`. It also accepts an asynchronous iterable of frames."""

    def _adapt_source(self, source: Any) -> Any:
        if isinstance(source, AsyncIterable):
            return _iterate_from_thread(source, asyncio.get_running_loop())
        return list(map(self._adapt_source, source)) if isinstance(source, list) else source

    def _create_notifier(self) -> Callable[[], object]:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise StandoffError("AsyncClient.watch requires a running event loop") from None
        event_ready = self._event_ready = asyncio.Event()

        def notify_consumer() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(event_ready.set)

        return notify_consumer

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Sighting:
        while True:
            self._event_ready.clear()
            try:
                sighting = self._get_next_sighting(wait=False)
            except queue.Empty:
                await self._event_ready.wait()
                continue
            if sighting is None:
                raise StopAsyncIteration
            return sighting

    async def aclose(self) -> None:
        """Cancel all streams immediately, without yielding the open sightings."""
        self._threads.cancel()
        await asyncio.to_thread(self._threads.join)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
