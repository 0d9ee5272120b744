"""The first stage of Watch: decode a frame, and detect its people."""

from dataclasses import dataclass

from standoff.v1 import standoff_pb2 as pb
from standoff.v1 import watch_pb2
from standoff_models.arrays import Floats, Pixels
from standoff_models.errors import ImageError, InputError, UnusableImageError
from standoff_models.tracking.clock import FrameCadence
from standoff_models.tracking.observations import FrameScan
from standoff_models.tracking.scanning import FrameScanner
from standoff_server.converters import requests
from standoff_server.converters.watch import WatchSpec
from standoff_server.workers.context import WorkerContext
from standoff_server.workers.payloads import SerializedPayload


@dataclass(frozen=True)
class ScanOutput:
    """The output of `scan_frame`."""

    people: SerializedPayload[FrameScan] | None = None  # None if nobody was detected
    face_count: int = 0
    small_face_count: int = 0
    rotation: int = 0
    is_settled: bool = False  # whether an unchanged frame would give the same `people`
    reference_size: tuple[int, int] | None = None  # the scanner's, for a new scanner to continue
    error: tuple[str, str] | None = None  # the reason code and message, for an unusable frame


class _ScanState:
    """The pinned state of `scan_frame`: the scanner, and the frame that a delta refers to."""

    def __init__(self, spec: WatchSpec) -> None:
        self.scanner = FrameScanner(spec.view)
        self._modality = spec.modality
        self._pixels: Pixels | Floats | None = None

    def read_frame(self, worker: WorkerContext, request: watch_pb2.WatchRequest) -> Pixels | Floats:
        """Decode the frame of `request`, or apply its delta to the previous frame."""
        pixels, self._pixels = self._pixels, None  # An error leaves no frame for the next delta.
        if request.HasField("frame"):
            pixels = self._decode_image(worker, request.frame)
        elif pixels is None:
            message = "delta requires a usable previous frame; send a whole frame"
            raise UnusableImageError(message, "WHOLE_FRAME_REQUIRED")
        for patch in request.delta.patches:
            patch_pixels = self._decode_image(worker, patch.image)
            height, width = patch_pixels.shape[:2]
            if patch.x + width > pixels.shape[1] or patch.y + height > pixels.shape[0]:
                raise ImageError(
                    f"a {width}x{height} patch at ({patch.x}, {patch.y}) extends beyond the frame, "
                    f"which is {pixels.shape[1]}x{pixels.shape[0]}"
                )
            pixels = pixels if pixels.flags.writeable else pixels.copy()
            pixels[patch.y : patch.y + height, patch.x : patch.x + width] = patch_pixels
        self._pixels = pixels
        return pixels

    def _decode_image(self, worker: WorkerContext, message: pb.Image) -> Pixels | Floats:
        image = requests.parse_image(message)
        if image.has_hint:
            raise InputError("a watched frame must not have a box, landmarks or aligned hint")
        return worker.pipeline.modalities[self._modality].locator.read_pixels(image)


def scan_frame(
    worker: WorkerContext, spec: WatchSpec, request: watch_pb2.WatchRequest, timing: FrameCadence
) -> ScanOutput:
    """Detect the people in the frame of `request`."""
    if "scan" not in worker.pinned_state:
        worker.pinned_state["scan"] = _ScanState(spec)
    state: _ScanState = worker.pinned_state["scan"]
    scanner, models = state.scanner, worker.pipeline.modalities[spec.modality]
    with worker.time_stage("scan"):
        try:
            pixels = state.read_frame(worker, request)
            scan = scanner.scan_frame(models, pixels, timing)
        except (ImageError, UnusableImageError) as error:
            return ScanOutput(rotation=scanner.rotation, error=(error.reason, str(error)))
    people = SerializedPayload.serialize(scan) if scan.has_people else None
    return ScanOutput(
        people,
        len(scan.faces),
        scan.small_face_count,
        scanner.rotation,
        scanner.is_settled,
        scanner.reference_size,
    )
