"""Decoding of a live stream: packets are received in a thread, timed, and shed when late."""

import math
import queue
import threading
import time
import zlib
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from standoff.cameras.capture.clock import FrameTiming, LiveClock
from standoff.cameras.ledger import FrameLedger
from standoff.cameras.sources import FrameSampler, SourceError
from standoff.decoding import PacketDecoder, Timeline

_MAX_LAG_SECONDS = 2.0
# After a pause of `_STALL_SECONDS`, packets under `_BURST_SPACING_SECONDS` apart form a burst.
_STALL_SECONDS, _BURST_SPACING_SECONDS, _MAX_BURST_SECONDS = 0.5, 0.03, 1.0
_MAX_PENDING_TIMINGS = 128
_REMEMBERED_PACKETS = 2048  # more than an HLS segment has
_UNTIMED_FORMATS = ("mpjpeg", "mjpeg", "h264", "hevc")


class ReceivedPacket(NamedTuple):
    arrival: float  # Unix time
    packet: av.Packet[Any]


def receive_bursts(
    container: InputContainer, stream: av.VideoStream, timeout: float
) -> Generator[list[ReceivedPacket]]:
    """Yield the packets of `stream`, grouping those that arrive in a burst after a stall.

    A separate thread demuxes them, so that arrival times do not depend on the decoder's speed.

    Raises:
        SourceError: No video packet arrived for `timeout` seconds.
    """
    packet_queue = queue.SimpleQueue[ReceivedPacket | Exception | None]()
    stop_event = threading.Event()

    def demux_packets() -> None:
        deadline = time.monotonic() + timeout
        try:
            # PyAV's timeout restarts at any packet, so audio would conceal a loss of video.
            for packet in container.demux():
                if packet.stream is stream:
                    packet_queue.put(ReceivedPacket(time.time(), packet))
                    deadline = time.monotonic() + timeout
                elif time.monotonic() > deadline:
                    raise SourceError(f"the camera sent no video for {timeout:g} s")
                if stop_event.is_set():
                    break
            packet_queue.put(None)
        except Exception as error:
            packet_queue.put(error)

    receiver = threading.Thread(target=demux_packets, name="standoff-receive", daemon=True)
    receiver.start()
    try:
        yield from _group_bursts(packet_queue)
    finally:
        stop_event.set()
        receiver.join()


def _group_bursts(
    packet_queue: queue.SimpleQueue[ReceivedPacket | Exception | None],
) -> Generator[list[ReceivedPacket]]:
    burst: list[ReceivedPacket] = []
    previous_arrival = -math.inf
    while True:
        try:
            item = packet_queue.get(timeout=_BURST_SPACING_SECONDS if burst else None)
        except queue.Empty:
            yield burst
            burst = []
            continue
        if burst and not (
            isinstance(item, ReceivedPacket)
            and item.arrival - previous_arrival < _BURST_SPACING_SECONDS
            and item.arrival - burst[0].arrival < _MAX_BURST_SECONDS
        ):
            yield burst
            burst = []
        if item is None:
            return
        if isinstance(item, Exception):
            raise item
        if burst or item.arrival - previous_arrival > _STALL_SECONDS:
            burst.append(item)
        else:
            yield [item]
        previous_arrival = item.arrival


class LiveDecoder:
    """Decodes and samples one camera's packets, over all of its connections."""

    def __init__(self, ledger: FrameLedger, frame_rate: float) -> None:
        self._ledger, self._frame_rate = ledger, frame_rate
        self._clock = LiveClock()
        self._latest_time = -math.inf
        self._recent_packets = deque[tuple[int | None, int]](maxlen=_REMEMBERED_PACKETS)

    def decode_bursts(
        self, stream: av.VideoStream, bursts: Iterable[Sequence[ReceivedPacket]]
    ) -> Generator[tuple[FrameTiming, av.VideoFrame]]:
        """Yield the sampled frames of one connection, with nondecreasing times."""
        decoder, sampler = PacketDecoder(stream, self._ledger), FrameSampler(self._frame_rate)
        timings: dict[int | None, FrameTiming | None] = {}
        latest_position, is_shedding = -math.inf, False
        try:
            for index, (packet, timing) in enumerate(self._time_packets(stream, bursts)):
                # After a dropped packet, decoding can resume only at a keyframe.
                is_late = timing is not None and time.time() > timing.due_time + _MAX_LAG_SECONDS
                is_shedding = is_late or (is_shedding and not packet.is_keyframe)
                if is_shedding and timing:
                    self._ledger.count_received()
                    if self._should_sample(sampler, timing.position):
                        self._ledger.count_skipped("overload", timestamp=timing.time)
                    continue
                packet.pts = index  # The decoder copies it to the frame.
                timings[index] = timing
                timings.pop(index - _MAX_PENDING_TIMINGS, None)
                for frame in decoder.decode_packet(packet):
                    frame_timing = timings.pop(frame.pts, timing)
                    if frame_timing is None:
                        self._ledger.count_skipped("replayed")
                        continue
                    self._ledger.record_decoded(frame_timing.position, frame.is_corrupt)
                    latest_position = max(latest_position, frame_timing.position)
                    if self._should_sample(sampler, latest_position):
                        yield self._keep_in_order(frame_timing), frame
        finally:
            decoder.finish()

    def _should_sample(self, sampler: FrameSampler, position: float) -> bool:
        is_sampled = sampler.should_sample(position)
        if not is_sampled:
            self._ledger.count_skipped("frame_rate")
        return is_sampled

    def _keep_in_order(self, timing: FrameTiming) -> FrameTiming:
        """Prevent a step backwards, which would end every sighting, unless the clock was reset."""
        if timing.time < self._latest_time <= time.time() + 1:
            timing = timing._replace(time=self._latest_time)
        self._latest_time = timing.time
        return timing

    def _time_packets(
        self, stream: av.VideoStream, bursts: Iterable[Sequence[ReceivedPacket]]
    ) -> Generator[tuple[av.Packet[Any], FrameTiming | None]]:
        """Yield each packet with its timing, which is None for a replayed or a flush packet."""
        format_name = stream.container.format.name
        timeline = Timeline(stream)
        self._clock.reset_anchor()
        # A reopened playlist starts with a segment that may have been examined already.
        previous_packets = set(self._recent_packets)
        for burst in bursts:
            new_indices = []
            for index, (_, packet) in enumerate(burst):
                if format_name == "hls" and packet.size:
                    fingerprint = (packet.pts, zlib.crc32(bytes(packet)))
                    if fingerprint in previous_packets:
                        continue
                    self._recent_packets.append(fingerprint)
                if packet.size:
                    new_indices.append(index)
            timings = {}
            if new_indices:
                arrivals = [burst[index].arrival for index in new_indices]
                positions = [
                    timeline.compute_position(burst[index].packet) for index in new_indices
                ]
                assigned = self._clock.assign_times(
                    arrivals, None if format_name in _UNTIMED_FORMATS else positions
                )
                timings = dict(zip(new_indices, assigned, strict=True))
            for index, (_, packet) in enumerate(burst):
                yield packet, timings.get(index)
