"""The SDK's input types, and the conversion of images to `Image` messages."""

import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from standoff import arrays
from standoff.errors import InvalidArgumentError
from standoff.v1 import standoff_pb2 as pb
from standoff.video import is_video_file, read_video

if TYPE_CHECKING:
    import PIL.Image

type ImageSource = str | os.PathLike[str] | bytes | NDArray[Any] | PIL.Image.Image
type ImageLike = ImageSource | Stokes | Frame
type Images = ImageLike | Clip | Sequence[ImageLike | Clip] | Iterator[ImageLike | Clip]

NEVER = datetime.fromtimestamp(0, UTC)  # As `expires_at`, it removes an expiry.
MODALITIES = ("face", "body", "thermal", "polarimetric", "thermal_to_thermal")
_URL_SCHEME = re.compile(r"\w{2,}://")
_VIDEO_SIGNATURE = re.compile(
    rb"....ftyp(?!avi[fs]|he[iv][cmsx]|m[is]f1)"  # MP4 and QuickTime, but not AVIF or HEIC
    rb"|....(moov|mdat|wide)|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01|\x30\x26\xb2\x75|DHAV"
    rb"|(....)?\x47(.{187}|.{191})\x47|\0\0\0?\x01[\x09\x27\x40\x46\x47\x67\xb3\xba]",
    re.DOTALL,
)
_IMAGE_SIGNATURES = (b"\xff\xd8", b"\x89PNG", b"II", b"MM", b"BM", b"P")
_MAX_VIDEO_BYTES = 200 * 2**20  # Sixteen 4K frames would not fit in a request, so fewer are sent.


class Stokes:
    """A polarimetric image. Each plane is a single-channel array or file, and may be signed."""

    def __init__(self, s0: ImageSource, s1: ImageSource, s2: ImageSource) -> None:
        self.planes: Sequence[ImageSource] = (s0, s1, s2)
        self.mosaic_angles: Sequence[int] = ()

    @classmethod
    def _from_planes(
        cls, planes: Sequence[ImageSource], mosaic_angles: Sequence[int] = ()
    ) -> Stokes:
        stokes = cls.__new__(cls)
        stokes.planes, stokes.mosaic_angles = planes, mosaic_angles
        return stokes

    @classmethod
    def from_angles(
        cls, i0: ImageSource, i45: ImageSource, i90: ImageSource, i135: ImageSource
    ) -> Stokes:
        """Create an image from intensities measured at polarizer angles 0, 45, 90 and 135."""
        return cls._from_planes((i0, i45, i90, i135))

    @classmethod
    def from_mosaic(cls, raw: ImageSource, angles: Sequence[int] = (90, 45, 135, 0)) -> Stokes:
        """Create an image from a raw mosaic whose 2x2 cells have `angles`, in row-major order."""
        return cls._from_planes((raw,), angles)


@dataclass(frozen=True)
class Frame:
    """An image with a hint that locates the person in it."""

    image: ImageLike
    box: ArrayLike | None = None  # x, y, width, height
    landmarks: ArrayLike | None = None  # five (x, y): eyes, nose tip, mouth corners
    aligned: bool = False  # the image is a five-point chip


@dataclass(frozen=True)
class Clip:
    """Frames of one recording of one person. `enroll` stores only the best few."""

    frames: Iterable[ImageLike]


@dataclass(frozen=True)
class TrackFrame:
    """One frame of a track, for `identify_stream`."""

    camera: str
    track: str
    image: ImageLike
    box: ArrayLike | None = None
    modality: str = "face"
    last: bool = False  # the server may discard the track's state after this frame
    body_box: ArrayLike | None = None  # the person's body in `image`, to fuse with the face


def _is_video_data(data: bytes) -> bool:
    """Return whether `data` starts with the signature of a video container or stream."""
    return not data.startswith(_IMAGE_SIGNATURES) and bool(_VIDEO_SIGNATURE.match(data))


def is_encoded(images: object) -> bool:
    """Return whether `images` holds only encoded images or None, so needs no conversion."""
    if isinstance(images, list | tuple):
        return all(map(is_encoded, images))
    return images is None or (isinstance(images, bytes) and not _is_video_data(images))


def redact_url(path: str) -> str:
    """Return `path` for display. A URL is reduced to its scheme, as it may contain a password."""
    return f"{scheme[0]}..." if (scheme := _URL_SCHEME.match(path)) else path


def _reject_url(path: object) -> None:
    if isinstance(path, str) and _URL_SCHEME.match(path):
        raise InvalidArgumentError(
            f"expected a file path, got a URL ({redact_url(path)}); "
            "for a camera, use `standoff watch` or `client.watch`",
            "BAD_FILE",
        )


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Read the file at `path`, rejecting URLs and files larger than a request."""
    _reject_url(path)
    try:
        if Path(path).stat().st_size > arrays.MAX_MESSAGE_BYTES:
            raise InvalidArgumentError(
                f"{os.fspath(path)} exceeds the request limit "
                f"of {arrays.MAX_MESSAGE_BYTES:,} bytes",
                "TOO_LARGE",
            )
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InvalidArgumentError(f"cannot read {os.fspath(path)}: {cause}", "BAD_FILE") from None


def _convert_pillow_image(image: PIL.Image.Image) -> NDArray[Any]:
    """Convert a PIL image to an upright BGR, BGRA or single-channel array."""
    from PIL import ImageOps

    try:
        upright = ImageOps.exif_transpose(image)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the image: {error}", "BAD_IMAGE") from None
    # Converting a 16-bit image to RGB would saturate it.
    if upright.mode.startswith(("I", "F")):
        return np.asarray(upright)
    if upright.has_transparency_data:
        rgba = np.asarray(upright.convert("RGBA"))
        if rgba[..., 3].min() < 255:
            return rgba[..., [2, 1, 0, 3]]
    return np.asarray(upright.convert("RGB"))[..., ::-1]


def _parse_floats(values: ArrayLike, count: int, parameter: str) -> list[float]:
    """Flatten `values` to exactly `count` floats. `parameter` names them in the error."""
    requirement = f"{parameter} must be {count} numbers"
    try:
        numbers: list[float] = np.asarray(values, np.float64).ravel().tolist()
    except TypeError, ValueError:
        raise InvalidArgumentError(f"{requirement}, got non-numeric values") from None
    if len(numbers) != count:
        raise InvalidArgumentError(f"{requirement}, got {len(numbers)}")
    return numbers


def build_box_message(box: ArrayLike, name: str) -> pb.Box:
    """Convert `box`, the x, y, width and height in the argument `name`, to a `Box` message."""
    x, y, width, height = _parse_floats(box, 4, name)
    return pb.Box(x=x, y=y, width=width, height=height)


def build_image_message(image: ImageLike) -> pb.Image:
    """Convert `image` to an `Image` message, reading the file if it is a path."""
    if isinstance(image, Frame):
        message = build_image_message(image.image)
        message.aligned |= image.aligned
        if image.box is not None:
            message.box.CopyFrom(build_box_message(image.box, "box"))
        if image.landmarks is not None:
            message.landmarks[:] = _parse_floats(image.landmarks, 10, "landmarks")
        return message
    if isinstance(image, bytes | bytearray | memoryview):
        return pb.Image(encoded=bytes(image))
    if isinstance(image, str | os.PathLike):
        return pb.Image(encoded=read_file(image))
    if isinstance(image, np.ndarray):
        return pb.Image(array=arrays.encode_array(image))
    if isinstance(image, Stokes):
        planes = [build_image_message(plane) for plane in image.planes]
        return pb.Image(stokes=pb.Stokes(planes=planes, mosaic_angles=image.mosaic_angles))
    pillow = sys.modules.get("PIL.Image")
    if pillow and isinstance(image, pillow.Image):
        return build_image_message(_convert_pillow_image(image))
    raise InvalidArgumentError(
        f"image must be a path, bytes, a PIL image or a NumPy array, got {type(image).__name__}"
    )


def read_clip(source: str | os.PathLike[str] | bytes) -> Clip:
    """Sample frames from a video file, subsampled to about `_MAX_VIDEO_BYTES` at most."""
    _reject_url(source)
    frames = list(read_video(source))
    return Clip(frames[:: math.ceil(sum(frame.nbytes for frame in frames) / _MAX_VIDEO_BYTES)])


def resolve_input(item: ImageLike | Clip) -> ImageLike | Clip:
    """Return `item`, or its sampled frames if it is a video file's path or contents."""
    if isinstance(item, str | os.PathLike) and is_video_file(item):
        return read_clip(item)
    return read_clip(item) if isinstance(item, bytes) and _is_video_data(item) else item


def iterate_inputs(images: Images) -> Iterable[ImageLike | Clip]:
    """Iterate over a collection of images and clips, or over a single one."""
    is_stacked = isinstance(images, np.ndarray) and images.ndim == 4
    collection: Any = (
        images if is_stacked or isinstance(images, list | tuple | Iterator) else [images]
    )
    return cast("Iterable[ImageLike | Clip]", collection)


def iterate_images(images: Images) -> Iterator[ImageLike]:
    """Iterate over `images`, replacing each clip or video file with its frames."""
    for item in map(resolve_input, iterate_inputs(images)):
        yield from item.frames if isinstance(item, Clip) else [item]


def build_image_messages(
    images: Images,
    box: ArrayLike | None = None,
    landmarks: ArrayLike | None = None,
    aligned: bool = False,
) -> list[pb.Image]:
    """Convert each of `images` to an `Image` message, applying the same hint to all."""
    if box is None and landmarks is None and not aligned:
        return [build_image_message(image) for image in iterate_images(images)]
    return [
        build_image_message(Frame(image, box, landmarks, aligned))
        for image in iterate_images(images)
    ]
