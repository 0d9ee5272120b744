"""Fake network cameras, a file server, a webhook receiver and an MQTT broker, all on loopback."""

import base64
import getpass
import http.server
import itertools
import json
import os
import re
import shutil
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import uuid
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial

import av
import paho.mqtt.client as mqtt
import pytest

from tests.support import encode_image, wait_until

PASSWORD = "hunter2-secret"
WEBHOOK_SECRET = "whsec_" + base64.b64encode(b"a signing key for the tests").decode()
_BASIC_CREDENTIALS = base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
_FRAME_RATE = 10
_SESSION_DESCRIPTION = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=gate\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\n"
    "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"
)
_AUDIO_DESCRIPTION = "m=audio 0 RTP/AVP 0\r\na=control:audio\r\n"


@contextmanager
def _serve_in_thread(server, certificate=None):
    """Run `server`, with TLS if `certificate` holds the paths of a certificate and its key."""
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*certificate)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def _generate_frames(camera):
    """Yield `camera.image` at `_FRAME_RATE` until `camera.disconnected` is set."""
    while not camera.disconnected.wait(1 / _FRAME_RATE):
        yield camera.image


class _RtspHandler(socketserver.StreamRequestHandler):
    """Serves RTSP with Basic authentication, and H.264 in RTP over TCP or UDP."""

    udp_port = None

    def handle(self):
        with suppress(OSError):
            while not self.server.disconnected.is_set() and (method := self._handle_request()):
                if method == "PLAY":
                    return self._stream_video()
        return None

    def _handle_request(self):
        lines = itertools.takewhile(bytes.strip, self.rfile)
        if not (request := b"".join(lines).decode()):
            return None
        method, status, headers, body = request.split()[0], "200 OK", "Session: 1\r\n", ""
        if _BASIC_CREDENTIALS not in request:
            self.server.failed_login_count += "Authorization" in request
            status, headers = "401 Unauthorized", 'WWW-Authenticate: Basic realm="gate"\r\n'
        elif method == "DESCRIBE":
            headers = "Content-Type: application/sdp\r\n"
            body = _SESSION_DESCRIPTION + _AUDIO_DESCRIPTION * (self.server.variant == "audio")
        elif method == "SETUP" and self.server.variant == "udp" and "/TCP" in request:
            status = "461 Unsupported Transport"
        elif method == "SETUP":
            headers += re.search(r"Transport: .*\r\n", request)[0]
            if match := re.search(r"client_port=(\d+)", request):
                self.udp_port = int(match[1])
        headers += re.search(r"CSeq: \d+\r\n", request)[0] + f"Content-Length: {len(body)}\r\n"
        self.wfile.write(f"RTSP/1.0 {status}\r\n{headers}\r\n{body}".encode())
        return method

    def _stream_video(self):
        encoder = av.CodecContext.create("h264", "w")
        encoder.height, encoder.width = self.server.image.shape[:2]
        encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, _FRAME_RATE)
        encoder.options = {"tune": "zerolatency", "preset": "veryfast", "g": "5", "qp": "18"}
        sequence_numbers = itertools.count()
        for index, image in enumerate(_generate_frames(self.server)):
            if self.server.variant == "audio":
                self._send_packet(
                    2, struct.pack(">BBHII", 0x80, 0, index, index * 800, 2) + bytes(800)
                )
            if image is None:
                continue
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts = index
            nal_units = re.split(b"\x00{2,3}\x01", bytes(encoder.encode(frame)[0]))[1:]
            for nal_unit in nal_units:
                marker_and_payload_type = 96 | (0x80 if nal_unit is nal_units[-1] else 0)
                header = struct.pack(
                    ">BBHII",
                    0x80,
                    marker_and_payload_type,
                    next(sequence_numbers),
                    index * 90000 // _FRAME_RATE,
                    1,
                )
                self._send_packet(0, header + nal_unit)

    def _send_packet(self, channel, packet):
        if self.udp_port:
            with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
                udp_socket.sendto(packet, ("127.0.0.1", self.udp_port))
        else:
            self.wfile.write(struct.pack(">cBH", b"$", channel, len(packet)) + packet)


class _HttpCameraHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.disconnected.is_set():
            return
        with suppress(OSError):
            if _BASIC_CREDENTIALS not in self.headers.get("Authorization", ""):
                self._send_headers(401, {"WWW-Authenticate": 'Basic realm="gate"'})
            elif self.server.variant in (".jpg", ".png"):
                image = encode_image(self.server.image, self.server.variant)
                self._send_headers(200, {"Content-Length": len(image)})
                self.wfile.write(image)
            else:
                self._stream_motion_jpeg()

    def _send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _stream_motion_jpeg(self):
        self._send_headers(200, {"Content-Type": "multipart/x-mixed-replace; boundary=frame"})
        for index, image in enumerate(_generate_frames(self.server)):
            jpeg = encode_image(image, ".jpg")
            header = f"Content-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            first_headers = {"no first boundary": header, "no first header": ""}
            header = f"--frame\r\n{header}"
            if index == 0:
                header = first_headers.get(self.server.variant, header)
            self.wfile.write(header.encode() + jpeg + b"\r\n")

    def log_message(self, *_):
        pass


@contextmanager
def serve_camera(image, scheme="rtsp", variant=None, certificate=None):
    """Run a fake camera that streams its `image` attribute, which the test may replace.

    While its `disconnected` event is set, it drops every connection. The RTSP variants are "udp"
    and "audio", whose video stops while `image` is None. The HTTP variants are the snapshots ".jpg"
    and ".png", and Motion JPEG with "no first boundary" or "no first header".
    """
    handler = _RtspHandler if scheme.startswith("rtsp") else _HttpCameraHandler
    camera = socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler)
    camera.image, camera.variant, camera.disconnected = image, variant, threading.Event()
    camera.failed_login_count = 0
    camera.url = f"{scheme}://admin:{PASSWORD}@127.0.0.1:{camera.server_address[1]}/stream"
    with _serve_in_thread(camera, certificate):
        try:
            yield camera
        finally:
            camera.disconnected.set()


class _QuietFileHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serve_directory(directory, certificate=None):
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(_QuietFileHandler, directory=directory)
    )
    with _serve_in_thread(server, certificate):
        yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"


class _WebhookHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.select_status(body)
        self.server.requests.append((status, self.headers, body))
        if status:
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            if status == 429:
                self.send_header("Retry-After", "120")
            self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def serve_webhook(statuses=()):
    """Run a receiver that responds with `statuses` in order, then with 200.

    A status of None closes the connection without a response. A test may replace `select_status`,
    which maps a request's body to a status.
    """
    receiver = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _WebhookHandler)
    statuses = iter(statuses)
    receiver.select_status, receiver.requests = lambda _: next(statuses, 200), []
    receiver.url = f"http://admin:{PASSWORD}@127.0.0.1:{receiver.server_port}/hook?token={PASSWORD}"
    with _serve_in_thread(receiver):
        yield receiver


def get_delivered_events(receiver):
    return [json.loads(body) for status, _, body in list(receiver.requests) if status == 200]


class Broker:
    """Mosquitto on a loopback port, which stays the same across restarts."""

    def __init__(self, directory, certificate=None):
        self._executable = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self._executable:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("mosquitto is not installed")
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            self.port = placeholder.getsockname()[1]
        self.url = f"{'mqtts' if certificate else 'mqtt'}://127.0.0.1:{self.port}"
        self._certificate, self._config_path = certificate, directory / "mosquitto.conf"
        lines = [
            f"listener {self.port} 127.0.0.1",
            "allow_anonymous true",
            f"user {getpass.getuser()}",
            "persistence true",
            f"persistence_location {directory}/",
        ]
        if certificate:
            lines += [f"certfile {certificate[0]}", f"keyfile {certificate[1]}"]
        self._config_path.write_text("\n".join(lines) + "\n")

    def start(self):
        command = [self._executable, "-c", self._config_path]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        wait_until(self._is_listening)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @contextmanager
    def subscribe(self):
        """Yield a growing list of all messages. The session outlasts a restart of the broker."""
        messages, subscribed = [], threading.Event()
        client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, uuid.uuid4().hex, False)
        if self._certificate:
            client.tls_set(str(self._certificate[0]))
        client.on_message = lambda _client, _data, message: messages.append(message)
        client.on_subscribe = lambda *_: subscribed.set()
        client.connect("127.0.0.1", self.port)
        client.subscribe("#", qos=1)
        client.loop_start()
        try:
            wait_until(subscribed.is_set)
            yield messages
        finally:
            client.disconnect()
            client.loop_stop()


def get_published_events(messages):
    return [
        json.loads(message.payload)
        for message in list(messages)
        if "/cameras/" in message.topic and message.payload
    ]
