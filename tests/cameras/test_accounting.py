"""Frame accounting, capture times and gaps, on a simulated network and clock."""

import itertools
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.videos import write_video
from standoff.cameras.capture import live
from standoff.cameras.capture.clock import LiveClock
from standoff.cameras.capture.live import LiveDecoder, ReceivedPacket
from standoff.cameras.ledger import FrameLedger
from tests.cameras.scenes import make_empty_frames

START_TIME, FRAME_RATE, FRAME_COUNT = 1_800_000_000.0, 25, 300


@pytest.fixture(scope="module")
def stream_path(tmp_path_factory):
    frames = [np.full((32, 32, 3), index % 200, np.uint8) for index in range(FRAME_COUNT)]
    path = tmp_path_factory.mktemp("stream") / "stream.mkv"
    return write_video(path, frames, FRAME_RATE, g="25", bf="0")


def decode_over_network(path, losses=(), stalls=(), swaps=(), decoder_pauses=()):
    """Decode `path` as a live stream; return the ledger, times, gaps and delivered packet count.

    `losses` are (first index, count) pairs, `stalls` and `decoder_pauses` are (index, seconds)
    pairs, and each of `swaps` exchanges a packet with the next.
    """
    ledger, clock = FrameLedger("gate", live=True), SimpleNamespace(now=START_TIME)
    with av.open(path) as container, pytest.MonkeyPatch.context() as patch:
        patch.setattr(live, "time", SimpleNamespace(time=lambda: clock.now))
        packets = [packet for packet in container.demux() if packet.size]
        for index in swaps:
            packets[index : index + 2] = packets[index + 1], packets[index]
        bursts, arrival = {}, START_TIME
        for index, packet in enumerate(packets):
            arrival = max(arrival, START_TIME + index / FRAME_RATE + dict(stalls).get(index, 0))
            if not any(first <= index < first + count for first, count in losses):
                bursts.setdefault(arrival, []).append(ReceivedPacket(arrival, packet))

        def deliver_bursts():
            for index, (arrival, burst) in enumerate(bursts.items()):
                clock.now = max(clock.now, arrival) + dict(decoder_pauses).get(index, 0)
                yield burst

        frames = LiveDecoder(ledger, 10).decode_bursts(container.streams.video[0], deliver_bursts())
        times, gaps = [], []
        for timing, _ in frames:
            assert timing.time <= clock.now + 0.1
            times.append(timing.time)
            gaps.append(ledger.record_examined(timing.time))
    return ledger.status, times, list(filter(None, gaps)), sum(map(len, bursts.values()))


INDICES = st.integers(0, FRAME_COUNT - 2)
DELAYS = st.lists(st.tuples(INDICES, st.floats(0.1, 8)), max_size=3)


@settings(max_examples=40)
@given(
    losses=st.lists(st.tuples(INDICES, st.integers(1, 80)), max_size=3),
    stalls=DELAYS,
    swaps=st.lists(INDICES, max_size=5),
    decoder_pauses=DELAYS,
)
def test_received_frames_equal_examined_plus_skipped(
    stream_path, losses, stalls, swaps, decoder_pauses
):
    status, times, gaps, delivered_count = decode_over_network(
        stream_path, losses, stalls, swaps, decoder_pauses
    )
    assert status.received == delivered_count == len(times) + sum(status.skipped.values())
    assert times == sorted(times)
    unexamined = [pair for pair in itertools.pairwise(times) if pair[1] - pair[0] > 2.001]
    assert [(gap.start, gap.end) for gap in gaps] == unexamined


def test_burst_after_stall_keeps_its_capture_times(stream_path):
    status, times, gaps, _ = decode_over_network(stream_path, stalls=[(50, 6)])
    assert times == pytest.approx(decode_over_network(stream_path)[1], abs=0.001, rel=0)
    assert (len(times), status.dropped, gaps) == (pytest.approx(120, abs=1), 0, [])


def test_slow_decoder_sheds_frames_and_reports_the_gap(stream_path):
    status, _, (gap,), _ = decode_over_network(stream_path, decoder_pauses=[(50, 6)])
    assert (gap.lost, "too slow" in gap.cause) == ("server", True)
    assert status.skipped["overload"] == pytest.approx(10 * (gap.end - gap.start), abs=2)


def test_motion_jpeg_burst_is_spread_over_the_stall():
    clock = LiveClock()
    for index in range(50):
        clock.assign_times([index / 10], None)
    timings = clock.assign_times([10.9] * 60, None)
    assert [timing.time for timing in timings] == pytest.approx(5 + np.arange(60) / 10)


def test_camera_clock_drift_does_not_accumulate():
    clock = LiveClock()
    for second in range(3600):
        (timing,) = clock.assign_times([second], [second * 0.999])
    assert timing.time == pytest.approx(second, abs=0.05)


def test_unexamined_stretches_of_a_recording_are_gaps(client):
    (empty,), gaps = make_empty_frames(1), []
    frames = [(0, empty), (2, empty), (5, empty), (6, b"junk"), (8, b"junk")]
    watch = client.watch("staff", frames, on_gap=gaps.append)
    assert list(watch) == []
    assert [(gap.start, gap.end) for gap in gaps] == [(2, 5), (5, 8)]
    assert "unusable" in gaps[1].cause
    (status,) = watch.cameras
    assert (status.received, status.frames, status.unusable) == (5, 3, 2)


def test_truncated_file_ends_with_a_gap(client, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (240, 48, 64, 3), np.uint8)
    path, gaps = write_video(tmp_path / "cut.mkv", noise, 30, g="10"), []
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 4])
    watch = client.watch("staff", path, on_gap=gaps.append)
    assert list(watch) == []
    (status,), (gap,) = watch.cameras, gaps
    assert (gap.start, gap.end) == (status.position, pytest.approx(8, abs=0.1))
    assert status.received == status.frames + sum(status.skipped.values())
    assert status.skipped["frame_rate"] == pytest.approx(2 * status.frames, abs=3)
