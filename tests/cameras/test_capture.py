"""Opening and decoding each kind of source, with no server."""

import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import av
import cv2
import numpy as np
import pytest

from benchmarks.videos import write_video
from standoff import InvalidArgumentError, SourceError, arrays, read_video
from standoff.cameras.capture import inputs
from standoff.cameras.capture.images import ImageFactory
from standoff.cameras.capture.live import receive_bursts
from standoff.cameras.deltas import DeltaEncoder
from standoff.cameras.feed import CameraLost, FrameBuffer
from standoff.cameras.readers import create_reader
from standoff.cameras.sources import CaptureOptions
from standoff.v1 import watch_pb2
from standoff.video import is_video_file
from tests.cameras.fakes import PASSWORD, serve_camera, serve_directory
from tests.support import encode_image, wait_until, write_self_signed_certificate


def make_gray_frame(level, shape=(96, 128)):
    return np.full((*shape, 3), level, np.uint8)


def open_reader(source, **options):
    return create_reader(source, "gate", CaptureOptions(10, **options))


def get_level(frame):
    return float(frame.image.luma.mean())


def decode_jpeg(image):
    return cv2.imdecode(np.frombuffer(image.encoded, np.uint8), cv2.IMREAD_COLOR)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return write_self_signed_certificate(tmp_path_factory.mktemp("tls"), "camera")


@pytest.mark.parametrize(
    ("scheme", "variant"),
    [
        ("rtsp", "udp"),
        ("rtsps", None),
        ("https", None),
        ("http", "no first boundary"),
        ("http", "no first header"),
        ("http", ".jpg"),
        ("https", ".png"),
    ],
)
def test_camera_is_read_continuously_as_live(certificate, scheme, variant):
    server_certificate = certificate if scheme.endswith("s") else None
    with serve_camera(make_gray_frame(60), scheme, variant, server_certificate) as camera:
        reader = open_reader(camera.url, ca_file=str(certificate[0]))
        with closing(reader.read_frames()) as frames:
            first = next(frames)
            camera.image = make_gray_frame(200)
            changed = next(frame for frame in frames if get_level(frame) > 190)
    assert get_level(first) == pytest.approx(60, abs=3)
    assert first.time < changed.time <= time.time()
    assert (reader.ledger.status.live, reader.ledger.status.unusable) == (True, 0)


@pytest.mark.parametrize("scheme", ["rtsps", "https"])
def test_tls_camera_must_be_signed_by_a_system_authority(certificate, monkeypatch, scheme):
    with serve_camera(make_gray_frame(60), scheme, certificate=certificate) as camera:
        with pytest.raises(SourceError, match="camera-ca"):
            next(open_reader(camera.url).read_frames())
        monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(certificate[0]))
        with closing(open_reader(camera.url).read_frames()) as frames:
            assert get_level(next(frames)) == pytest.approx(60, abs=3)


def write_segments(directory):
    """Write six HLS segments of one second, with gray levels 40, 80 and so on."""
    options = {"segment_time": "1"}
    with av.open(directory / "%d.ts", "w", "segment", container_options=options) as output:
        stream = output.add_stream("h264", 10, {"tune": "zerolatency", "g": "10"})
        stream.codec_context.width, stream.codec_context.height = 128, 96
        for index in range(60):
            frame = av.VideoFrame.from_ndarray(make_gray_frame(40 * (index // 10 + 1)), "bgr24")
            output.mux(stream.encode(frame))


def write_playlist(directory, segment_count, last_line=""):
    lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", "#EXT-X-MEDIA-SEQUENCE:0"]
    lines += [f"#EXTINF:1.0,\n{index}.ts" for index in range(segment_count)]
    (directory / "next.m3u8").write_text("\n".join([*lines, last_line]) + "\n")
    (directory / "next.m3u8").replace(directory / "live.m3u8")


@pytest.mark.parametrize("use_tls", [False, True])
def test_hls_starts_at_newest_segment_and_does_not_replay_it(tmp_path, certificate, use_tls):
    write_segments(tmp_path)
    with serve_directory(tmp_path, certificate if use_tls else None) as address:
        reader = open_reader(f"{address}/live.m3u8", ca_file=str(certificate[0]))
        status, frames = reader.ledger.status, []
        for segment_count in (4, 5):
            write_playlist(tmp_path, segment_count)
            received_count = status.received
            with ThreadPoolExecutor(1) as pool:
                connection = pool.submit(list, reader.read_frames())
                wait_until(lambda count=received_count: status.received > count)
                write_playlist(tmp_path, segment_count + 1, "#EXT-X-ENDLIST")
            frames += connection.result()
    assert list(map(get_level, frames)) == pytest.approx(np.repeat([160, 200, 240], 10), abs=3)
    assert status.skipped["replayed"] == 10
    times = [frame.time for frame in frames]
    assert times == sorted(times)


def test_camera_that_sends_only_audio_is_lost():
    with serve_camera(make_gray_frame(60), variant="audio") as camera:
        video_input = inputs.RtspInput(camera.url, None)
        with video_input.open_container() as container:
            camera.image = None
            with pytest.raises(SourceError, match="no video"):
                list(receive_bursts(container, container.streams.video[0], timeout=0.3))


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_wrong_password_is_retried_only_after_minutes(caplog, scheme):
    with serve_camera(make_gray_frame(60), scheme) as camera:
        buffer = FrameBuffer(open_reader(camera.url.replace(PASSWORD, "wrong")), True)
        buffer.start()
        marker = buffer.get_item(25)
        buffer.stop()
    assert isinstance(marker, CameraLost)
    assert "check the user name and password" in marker.cause
    assert "waiting 5 minutes" in caplog.text


def test_macos_camera_is_opened_at_a_supported_frame_rate(monkeypatch):
    """The capture device is a mock, which accepts only 25 frames a second."""

    def open_device(_address, format, container_options):
        if container_options["framerate"] != "25":
            raise av.error.OSError(5, "Input/output error")
        return format

    monkeypatch.setattr(av, "open", open_device)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        device = inputs.DeviceInput("0")
    assert device.open_container() == "avfoundation"


@pytest.mark.parametrize("filename", ["b-frames.avi", "b-frames.mkv", "b-frames.h264"])
def test_b_frames_are_timed_in_display_order(tmp_path, filename):
    frames = [make_gray_frame(20 + 4 * index) for index in range(50)]
    path = write_video(tmp_path / filename, frames, bf="3", x264opts="b-adapt=0")
    timed_frames = list(open_reader(path).read_frames())
    assert [frame.time for frame in timed_frames] == pytest.approx(np.arange(50) / 10)
    assert list(map(get_level, timed_frames)) == pytest.approx(20 + 4 * np.arange(50), abs=3)


def test_concatenated_recordings_continue_the_timeline(tmp_path):
    part = write_video(tmp_path / "part.ts", [make_gray_frame(60)] * 15).read_bytes()
    (tmp_path / "whole.ts").write_bytes(part * 3)
    times = [frame.time for frame in open_reader(tmp_path / "whole.ts").read_frames()]
    assert times == pytest.approx(np.arange(45) / 10)


def test_h265_is_decoded_after_a_lost_frame(tmp_path):
    options = {"x265-params": "bframes=0:keyint=100:scenecut=0:log-level=none"}
    frames = [make_gray_frame(20 + 4 * index) for index in range(30)]
    intact_path = write_video(tmp_path / "intact.mkv", frames, codec="libx265", **options)
    with av.open(intact_path) as source, av.open(tmp_path / "lost.mkv", "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(source.demux()):
            if packet.size and index != 5:
                packet.stream = stream
                output.mux(packet)
    reader = open_reader(tmp_path / "lost.mkv")
    assert (
        len(list(reader.read_frames())) == len(list(read_video(tmp_path / "lost.mkv", None))) == 29
    )
    assert (reader.ledger.status.missing, reader.ledger.status.damaged) == (1, 24)


def test_file_type_is_detected_from_contents(tmp_path):
    write_video(tmp_path / "clip.mkv", [make_gray_frame(60)] * 3).rename(tmp_path / "clip.export")
    (tmp_path / "photo").write_bytes(encode_image(make_gray_frame(60), ".jpg"))
    (tmp_path / "notes.txt").write_text("text\n" * 2000)
    assert [path.name for path in tmp_path.iterdir() if is_video_file(path)] == ["clip.export"]


def test_read_video_corrects_pixel_aspect_ratio(tmp_path):
    path = write_video(tmp_path / "cif.mp4", [make_gray_frame(60)] * 2, x264opts="sar=2/1")
    assert next(read_video(path.read_bytes())).shape == (96, 256, 3)


def test_playlist_given_as_bytes_opens_no_file(tmp_path):
    path = write_video(tmp_path / "private.ts", [make_gray_frame(60)] * 10)
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n"
    with pytest.raises(InvalidArgumentError):
        next(read_video(playlist.encode()))


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation_is_clockwise_for_video_and_images(tmp_path, degrees):
    image = make_gray_frame(20)
    image[:32, :32] = 230
    expected = np.rot90(image, -degrees // 90).astype(int)
    (frame,) = open_reader(write_video(tmp_path / "a.mp4", [image]), rotation=degrees).read_frames()
    assert np.abs((decode_jpeg(frame.image.encode()) - expected).mean(axis=2)).mean() < 3
    for frame in open_reader([image, encode_image(image)], rotation=degrees).read_frames():
        assert np.array_equal(arrays.decode_array(frame.image.array), expected)


@pytest.mark.parametrize("shape", [(240, 320), (243, 325)])
def test_deltas_reconstruct_the_frame_and_omit_what_is_unchanged(shape):
    factory, encoder = ImageFactory(CaptureOptions(10)), DeltaEncoder()
    scene, canvas, patch_counts = make_gray_frame(100, shape), None, []
    changes = [(0, 0), (2, 0), (4, 0), (90, 0), (90, 8), (90, 16)]
    for corner_change, slow_change in changes:
        scene[-20:, -20:], scene[10:30, 10:30] = 100 + corner_change, 100 + slow_change
        request = watch_pb2.WatchRequest()
        encoder.set_content(
            request, factory.create_image(av.VideoFrame.from_ndarray(scene, "bgr24"))
        )
        if request.HasField("frame"):
            canvas = decode_jpeg(request.frame)
        for patch in request.delta.patches:
            pixels = decode_jpeg(patch.image)
            canvas[patch.y :, patch.x :][: len(pixels), : pixels.shape[1]] = pixels
        patch_counts.append(len(request.delta.patches) if request.HasField("delta") else None)
    assert patch_counts == [None, 0, 0, 1, 0, 1]
    assert np.percentile(np.abs(canvas.astype(int) - scene), 99.9) < 6


def test_exposure_drift_sends_no_patch_but_a_faint_object_does():
    factory, encoder, contents = ImageFactory(CaptureOptions(10)), DeltaEncoder(), []
    scene = make_gray_frame(80, (240, 320))
    scene[:, 160:] = 220
    with_object = scene.copy()
    with_object[100:132, 40:72] = 60
    for gain, image in ((1, scene), (0.93, scene), (0.93, with_object), (0.8, with_object)):
        request = watch_pb2.WatchRequest()
        frame = av.VideoFrame.from_ndarray((image * gain).astype(np.uint8), "bgr24")
        encoder.set_content(request, factory.create_image(frame))
        contents.append((request.WhichOneof("content"), len(request.delta.patches)))
    assert contents == [("frame", 0), ("delta", 0), ("delta", 1), ("frame", 0)]


def test_unchanged_scene_is_refreshed_every_two_seconds():
    frame = av.VideoFrame.from_ndarray(make_gray_frame(80), "bgr24")
    image, encoder = ImageFactory(CaptureOptions(10)).create_image(frame), DeltaEncoder()
    requests = [watch_pb2.WatchRequest(time=index / 2) for index in range(10)]
    for request in requests:
        encoder.set_content(request, image)
    assert [request.time for request in requests if request.HasField("frame")] == [0, 2, 4]
