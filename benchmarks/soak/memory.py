"""Memory stays bounded for every call, and for any number of calls."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import cv2
import grpc
import numpy as np

from benchmarks.soak.servers import (
    API_KEY,
    LONG_TIMEOUT,
    generate_templates,
    read_megabytes,
    read_peak_megabytes,
    reset_memory_peaks,
)
from standoff import InvalidArgumentError, NotFoundError
from standoff.v1 import standoff_pb2 as pb
from standoff_models.imaging.images import encode_jpeg

_MAX_CALL_MEGABYTES = 1000  # MB
_MAX_RETAINED_MEGABYTES = 100  # MB, after many enrolments
_LARGE_REQUEST = 255 * 2**20
_IDENTIFY, _HEALTH = "/standoff.v1.StandoffService/Identify", "/grpc.health.v1.Health/Check"


def run_mixed_calls(context, calls):
    workload, rng, numbers = context.workload, np.random.default_rng(0), itertools.count()

    def resize_randomly(image):
        side = int(rng.integers(150, 330))
        vertical_padding, horizontal_padding = rng.integers(0, 120, 2).tolist()
        return encode_jpeg(
            cv2.copyMakeBorder(
                cv2.resize(image, (side, side)), 0, vertical_padding, 0, horizontal_padding, 0
            ),
            90,
        )

    images = [
        resize_randomly(workload.images[index % len(workload.images)]) for index in range(1500)
    ]
    images += [workload.render_scene(1, seed) for seed in range(3)] + [
        f[0] for f in workload.simulate_condition("tilt-heavy", 30)
    ]

    def send_call(number):
        image, kind = images[number * 7 % len(images)], number % 50
        with suppress(NotFoundError, InvalidArgumentError):
            if kind == 0:
                client.enroll("g", f"passing{number}", image, insist=True)
            elif kind == 1:
                client.delete_subject("g", f"passing{number - 1001}")
            elif kind < 4:
                client.verify(image, gallery="g", subject_id=workload.names[0])
            elif kind < 14:
                client.get_subject("g", workload.names[0])
            else:
                client.identify("g", image[:200] if kind < 18 else image)

    with (
        context.start_server() as (server, client),
        ThreadPoolExecutor(8) as pool,
    ):
        workload.enroll_subjects(client, "g")
        sizes = []
        for _ in range(10):
            list(pool.map(send_call, itertools.islice(numbers, calls // 10)))
            sizes.append(read_megabytes(server))
    assert sizes[-1] < 1.1 * sizes[2], f"memory grew: {sizes}"
    return f"{calls:,} mixed calls; MB after each tenth: {sizes}"


def run_enrollments(context, count):
    photos = context.list_photos(count)

    def enroll_photo(name, file):
        with suppress(InvalidArgumentError):  # For example, a photo of two people.
            client.enroll("g", name, file, insist=True)

    with context.start_server() as (server, client), ThreadPoolExecutor(8) as pool:
        client.create_gallery("g")
        idle = read_megabytes(server)
        list(pool.map(enroll_photo, *zip(*photos, strict=True)))
        retained, gallery = read_megabytes(server) - idle, client.get_gallery("g")
    assert gallery.subjects and retained < _MAX_RETAINED_MEGABYTES, f"{retained} MB were retained"
    return (
        f"{gallery.spaces[0].templates:,} photos of {gallery.subjects:,} people "
        f"added {retained} MB "
        f"to an idle server's {idle}"
    )


def run_keyless(context, count):
    """Send large requests without a key, then with one, then many small requests without."""
    image = pb.Image(encoded=bytes(_LARGE_REQUEST))
    large = pb.IdentifyRequest(gallery="g", frames=[image]).SerializeToString()

    def get_status_code(request, key, method=_IDENTIFY):
        with grpc.insecure_channel(
            server.address, [("grpc.use_local_subchannel_pool", 1)]
        ) as channel:
            metadata = [("authorization", f"Bearer {key}")] if key else []
            return channel.unary_unary(method).future(request, LONG_TIMEOUT, metadata).code()

    def measure_added_megabytes(key, method, expected):
        reset_memory_peaks(server)
        statuses = set(pool.map(lambda _: get_status_code(large, key, method), range(count)))
        assert statuses <= expected, statuses
        return read_peak_megabytes(server) - idle

    codes = grpc.StatusCode
    with context.start_server() as (server, client), ThreadPoolExecutor(count) as pool:
        client.create_gallery("g")
        idle, small_request_count = read_megabytes(server), 100 * count
        keyless_megabytes = measure_added_megabytes("", _IDENTIFY, {codes.UNAUTHENTICATED})
        health_megabytes = measure_added_megabytes(
            "", _HEALTH, set(codes) - {codes.DEADLINE_EXCEEDED}
        )
        keyed_megabytes = measure_added_megabytes(
            API_KEY, _IDENTIFY, {codes.INVALID_ARGUMENT, codes.RESOURCE_EXHAUSTED}
        )
        assert set(
            pool.map(get_status_code, [b""] * small_request_count, [""] * small_request_count)
        ) == {codes.UNAUTHENTICATED}
    with context.start_server() as (_, client):
        entries = list(client.query_audit(outcome="UNAUTHENTICATED"))
    assert sum(entry.calls for entry in entries) == count + small_request_count, (
        "refusals went uncounted"
    )
    assert len(entries) < small_request_count / 10, f"{len(entries)} audit entries"
    result = (
        f"{count} calls of 255 MiB at once added {keyless_megabytes} MB without a key, "
        f"{health_megabytes} MB as health "
        f"checks and {keyed_megabytes} MB with a key; "
        f"{count + small_request_count:,} keyless calls made "
        f"{len(entries)} audit entries"
    )
    # The server admits two such requests at a time. One with a key is held four times over on its
    # way through the API process, and twice in its worker.
    assert (
        keyless_megabytes < 255
        and health_megabytes < 2 * _MAX_CALL_MEGABYTES
        and keyed_megabytes < 2 * 7 * 255
    ), result
    return result


def _render_large_image(image, height, width):
    """Return an image of `height` by `width` with the face at its center."""
    side = min(height, width) // 2
    vertical_padding, horizontal_padding = (height - side) // 2, (width - side) // 2
    face = cv2.resize(image, (side, side))
    return cv2.copyMakeBorder(
        face,
        vertical_padding,
        vertical_padding,
        horizontal_padding,
        horizontal_padding,
        cv2.BORDER_REPLICATE,
    )


def _render_crowd(workload, faces):
    side = 14
    cells = [
        workload.images[index % len(workload.images)] * np.uint8(index < faces)
        for index in range(side**2)
    ]
    rows = [np.hstack(cells[index : index + side]) for index in range(0, side**2, side)]
    return encode_jpeg(np.vstack(rows), 90)


def _build_largest_calls(workload, client, percent):
    """Return, by description, a function that makes each call at `percent` of its size limit."""

    def scale_limit(limit):
        return max(1, limit * percent // 100)

    def import_bodies():
        count = scale_limit(15_000)
        names = [str(index) for index in range(count)]
        client.import_templates("g", names, generate_templates(count, 4096, 0), modality="body")

    def import_faces():
        count = scale_limit(100_000)
        client.import_templates(
            "g", [str(index) for index in range(count)], generate_templates(count, 128, 0)
        )

    face = workload.images[0]
    camera_image = _render_large_image(face, 3000, 4000)
    photo = encode_jpeg(camera_image, 90).ljust(
        2_500_000, b"0"
    )  # as large a file as a camera writes
    photos = [photo + str(index).encode() for index in range(scale_limit(100))]
    largest_png = _render_large_image(face, 8000, 8000).astype(np.uint16) * 257
    largest_png = cv2.imencode(".png", largest_png)[1].tobytes()
    probes = [workload.clean[index % len(workload.clean)] for index in range(scale_limit(256))]
    return {
        "Enroll, 12-megapixel photos": lambda: client.enroll("g", "large", photos, insist=True),
        "Identify, 12-megapixel frames": lambda: client.identify("g", photos),
        "Identify, raw frames": lambda: client.identify("g", [camera_image] * scale_limit(7)),
        "Identify, a raw frame of 64 megapixels": lambda: client.identify(
            "g", _render_large_image(face, 8000, 8000)
        ),
        "Identify, 64 megapixels of 16 bits": lambda: client.identify(
            "g", [largest_png] * scale_limit(4)
        ),
        "Verify, the same": lambda: client.verify(largest_png, largest_png),
        "Enroll, the same": lambda: client.enroll(
            "g", "deep", [largest_png, largest_png + b"0"], insist=True
        ),
        "Every face of a crowd, top 100": lambda: client.identify_all(
            "g", _render_crowd(workload, scale_limit(196)), top_k=100, include_crops=True
        ),
        "IdentifyMany, top 100": lambda: client.identify_many(
            "g", probes, top_k=100, include_crops=True
        ),
        "ListSubjects": lambda: client.list_subjects_page("g", page_size=1000),
        "ImportTemplates, faces": import_faces,
        "ImportTemplates, bodies": import_bodies,
        "ExportTemplates, bodies": lambda: client.export_templates("g", modality="body"),
    }


def run_largest_calls(context, percent):
    """Measure each call's peak memory, on subjects with maximal metadata. A rejection counts."""
    workload, added = context.workload, {}
    with context.start_server() as (server, client):
        workload.enroll_subjects(client, "g")
        names = [f"imported {index}" for index in range(10 * percent)]
        client.import_templates("g", names, generate_templates(len(names), 128, 1))
        for subject in list(client.list_subjects("g")):
            client.update_subject("g", subject.subject_id, metadata={"notes": "x" * 65_500})
        for label, call in _build_largest_calls(workload, client, percent).items():
            reset_memory_peaks(server)
            before = read_megabytes(server)
            try:
                call()
            except InvalidArgumentError as error:
                label += f" (refused: {error.reason})"
            added[label] = read_peak_megabytes(server) - before
        final_megabytes = read_megabytes(server)
    table = "".join(f"\n  {label}: {size}" for label, size in added.items())
    assert max(added.values()) < _MAX_CALL_MEGABYTES, table
    return f"the server ended at {final_megabytes} MB. MB that each call added at its peak:{table}"
