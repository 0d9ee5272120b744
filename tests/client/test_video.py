"""Decoding video files. Each test frame encodes its index in its brightness."""

import av
import numpy as np
import pytest

from standoff import InvalidArgumentError, inputs, read_video
from tests.support import assert_raises_reason

INDEXED_FRAMES = [np.full((48, 64, 3), 2 * index, np.uint8) for index in range(100)]


def write_clip(path, frames, codec="libx264", pixel_format="yuv420p", rotation=0, **options):
    with av.open(str(path), "w", options=options) as clip:
        stream = clip.add_stream(codec, rate=10, options={"g": "10"})
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = frames[0].shape[:2], pixel_format
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            frame_format = "bgr24" if frame.ndim == 3 else "gray16le"
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format=frame_format)))
        clip.mux(stream.encode())
    return path


def assert_evenly_sampled(path, first, last):
    indices = [frame.mean() / 2 for frame in read_video(path)]
    assert len(indices) == 16
    assert np.diff([first, *indices, last]).max() < (last - first) / 8 + 1


@pytest.mark.parametrize(
    ("filename", "options"), [("plain.mp4", {}), ("live.mkv", {"live": "1"}), ("raw.h264", {})]
)
def test_frames_are_evenly_sampled_with_or_without_duration(tmp_path, filename, options):
    assert_evenly_sampled(write_clip(tmp_path / filename, INDEXED_FRAMES, **options), 0, 99)
    assert len(inputs.build_image_messages(tmp_path / filename)) == 16


def test_stream_copy_trimmed_clip_is_sampled_from_its_start(tmp_path):
    """A clip trimmed without re-encoding still contains and counts the frames before its start."""
    untrimmed_path = write_clip(tmp_path / "whole.mp4", INDEXED_FRAMES)
    with (
        av.open(str(untrimmed_path)) as source,
        av.open(str(tmp_path / "trimmed.mp4"), "w") as clip,
    ):
        stream = clip.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            trim_offset = round(7.5 / packet.time_base)
            packet.pts, packet.dts, packet.stream = (
                packet.pts - trim_offset,
                packet.dts - trim_offset,
                stream,
            )
            clip.mux(packet)
    assert_evenly_sampled(tmp_path / "trimmed.mp4", 75, 99)


def test_recording_starting_between_keyframes_is_decoded(tmp_path):
    path = write_clip(tmp_path / "raw.h264", INDEXED_FRAMES)
    path.write_bytes(path.read_bytes()[path.stat().st_size // 2 :])
    assert len(list(read_video(path))) == 16


@pytest.mark.parametrize("pixel_format", ["gray16le", "yuv420p16le"])
def test_16_bit_video_preserves_intensity_levels(tmp_path, pixel_format):
    counts = (14_000 + np.arange(48 * 64).reshape(48, 64) // 10).astype(np.uint16)
    (frame,) = read_video(write_clip(tmp_path / "lwir.mkv", [counts], "ffv1", pixel_format))
    assert len(np.unique(frame)) > 200


def test_display_rotation_is_applied(tmp_path):
    marked = INDEXED_FRAMES[0].copy()
    marked[:16, :16] = 255
    (frame,) = read_video(write_clip(tmp_path / "phone.mp4", [marked], rotation=-90))
    assert frame.shape == (64, 48, 3)
    assert frame[:8, -8:].min() > 200


def test_frame_count_is_reduced_to_fit_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_MAX_VIDEO_BYTES", 5 * INDEXED_FRAMES[0].nbytes)
    assert len(inputs.build_image_messages(write_clip(tmp_path / "large.mp4", INDEXED_FRAMES))) == 4


def test_invalid_video_file_or_url_is_rejected(tmp_path):
    (tmp_path / "text.mp4").write_text("no video")
    for filename in ("text.mp4", "missing.mp4"):
        with assert_raises_reason(InvalidArgumentError, "BAD_FILE", filename):
            inputs.build_image_messages(tmp_path / filename)
    with assert_raises_reason(InvalidArgumentError, "BAD_FILE", "^expected a file path, got a URL"):
        inputs.build_image_messages("rtsp://user:password@127.0.0.1/gate.mp4")
