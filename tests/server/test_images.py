"""Image file formats and array layouts, sent over a real gRPC channel."""

import io
import struct

import av
import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from standoff import InvalidArgumentError, NoFaceError
from standoff_models.imaging.images import read_image
from tests.support import (
    ENROLLED,
    PHOTO_PATHS,
    assert_raises_reason,
    encode_image,
    load_photo,
    make_unit_vectors,
)

SUBJECT_ID = ENROLLED[3]
BGR = (load_photo(SUBJECT_ID, 1) * (0.75, 0.85, 1)).astype(np.uint8)
RGB, GRAY = Image.fromarray(BGR[..., ::-1]), cv2.cvtColor(BGR, cv2.COLOR_BGR2GRAY)


def save_with_pillow(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def encode_with_exif_rotation(image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return save_with_pillow(RGB.transpose(Image.Transpose.ROTATE_90), image_format, exif=exif)


def encode_tiff(values, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, values, **options)
    return stream.getvalue()


def make_iso_box(box_type, *parts):
    return struct.pack(">I", 8 + sum(map(len, parts))) + box_type + b"".join(parts)


def encode_heic(bgr):
    """Encode one rotated HEVC frame with an `irot` property, like a phone's portrait photo."""
    stream = io.BytesIO()
    with av.open(stream, "w", "mp4") as clip:
        video = clip.add_stream("libx265", options={"x265-params": "log-level=none"})
        video.codec_context.height, video.codec_context.width = bgr.shape[:2]
        frame = av.VideoFrame.from_ndarray(np.rot90(bgr).copy(), format="bgr24")
        clip.mux([*video.encode(frame), *video.encode()])
    with av.open(io.BytesIO(stream.getvalue())) as clip:
        decoder_config, bitstream = (
            clip.streams[0].codec_context.extradata,
            bytes(next(clip.demux())),
        )
    version = bytes(4)
    file_type = make_iso_box(b"ftyp", b"heic", version, b"mif1heic")
    properties = (
        make_iso_box(b"hvcC", decoder_config),
        make_iso_box(b"ispe", version, struct.pack(">II", *bgr.shape[:2])),
        make_iso_box(b"irot", b"\3"),
    )
    associations = make_iso_box(b"ipma", version, struct.pack(">IH4B", 1, 1, 3, 0x81, 2, 0x83))
    location = struct.pack(">BB4HII", 0x44, 0, 1, 1, 0, 1, len(file_type) + 8, len(bitstream))
    meta = make_iso_box(
        b"meta",
        version,
        make_iso_box(b"hdlr", version, bytes(4), b"pict", bytes(13)),
        make_iso_box(b"pitm", version, b"\0\1"),
        make_iso_box(b"iloc", version, location),
        make_iso_box(
            b"iinf", version, b"\0\1", make_iso_box(b"infe", b"\2\0\0\0", b"\0\1\0\0hvc1\0")
        ),
        make_iso_box(b"iprp", make_iso_box(b"ipco", *properties), associations),
    )
    return file_type + make_iso_box(b"mdat", bitstream) + meta


def embed_in_frame(face_width, height, width):
    side = round(face_width * 180 / 95)
    frame = np.full((height, width, 3), 90, np.uint8)
    frame[300 : 300 + side, 1200 : 1200 + side] = cv2.resize(BGR, (side, side), interpolation=3)
    return frame


VALID_IMAGES = {
    **{
        f"EXIF rotation, {image_format}": lambda image_format=image_format: (
            encode_with_exif_rotation(image_format)
        )
        for image_format in ("JPEG", "PNG", "TIFF", "WEBP", "AVIF")
    },
    "EXIF rotation, Pillow": lambda: Image.open(io.BytesIO(encode_with_exif_rotation("JPEG"))),
    **{
        mode: lambda mode=mode: save_with_pillow(RGB.convert(mode), "PNG")
        for mode in ("L", "LA", "P", "RGBA")
    },
    **{
        f"CMYK {image_format}": lambda image_format=image_format: save_with_pillow(
            RGB.convert("CMYK"), image_format
        )
        for image_format in ("JPEG", "TIFF")
    },
    **{f"Pillow {mode}": lambda mode=mode: RGB.convert(mode) for mode in ("P", "RGBA", "CMYK")},
    **{
        image_format: lambda image_format=image_format: encode_image(BGR, image_format)
        for image_format in (".webp", ".bmp", ".tiff")
    },
    "HEIC": lambda: encode_heic(BGR),
    "JPEG with no end marker": lambda: save_with_pillow(RGB, "JPEG")[:-2],
    "progressive JPEG with no end marker": lambda: save_with_pillow(RGB, "JPEG", progressive=True)[
        :-2
    ],
    "float64 TIFF": lambda: encode_tiff(GRAY / 255),
    "Zstandard TIFF": lambda: encode_tiff(np.asarray(RGB), compression="zstd"),
    "16-bit Zstandard TIFF": lambda: encode_tiff(GRAY.astype(np.uint16) * 16, compression="zstd"),
    "float64 Zstandard TIFF": lambda: encode_tiff(
        np.asarray(RGB) / 255, photometric="rgb", compression="zstd"
    ),
    "PGM": lambda: encode_image(GRAY, ".pgm"),
    "16-bit": lambda: encode_image(BGR.astype(np.uint16) * 257),
    "16-bit, Pillow": lambda: Image.fromarray(GRAY.astype(np.uint16) * 257),
    "12 bits in 16": lambda: encode_image(GRAY.astype(np.uint16) * 16, ".tiff"),
    "grayscale array": lambda: GRAY,
    "float array": lambda: BGR / 255,
    "non-contiguous array": lambda: np.asfortranarray(BGR.repeat(2, 1))[:, ::2],
    "four-channel array": lambda: cv2.cvtColor(BGR, cv2.COLOR_BGR2BGRA),
    "1,500 px face": lambda: encode_image(cv2.resize(BGR, (2840, 2840)), ".jpg"),
    "tight crop": lambda: cv2.imread(str(PHOTO_PATHS[SUBJECT_ID][1]))[22:108, 10:82],
    "45 px face in 1080p": lambda: encode_image(embed_in_frame(45, 1080, 1920), ".jpg"),
    "raw 4K frame": lambda: embed_in_frame(120, 2160, 3840),
}


def make_bmp_with_declared_size(width, height):
    data = encode_image(BGR, ".bmp")
    return data[:18] + struct.pack("<ii", width, height) + data[26:]


INVALID_IMAGES = {
    "empty": (b"", "empty"),
    "text": (b"id,image\n" * 50, "not a JPEG"),
    **{
        f"truncated {image_format}": (
            encode_image(BGR, image_format)[: len(encode_image(BGR, image_format)) * 2 // 3],
            "truncated",
        )
        for image_format in (".jpg", ".png", ".webp", ".bmp", ".tiff")
    },
    **{
        f"truncated {image_format}": (data[: len(data) * 9 // 10], "truncated")
        for image_format, data in {
            "progressive JPEG": save_with_pillow(RGB, "JPEG", progressive=True),
            "AVIF": save_with_pillow(RGB, "AVIF"),
            "transparent PNG": save_with_pillow(RGB.convert("RGBA"), "PNG"),
            "float64 TIFF": encode_tiff(GRAY / 255),
        }.items()
    },
    "complex TIFF": (encode_tiff(GRAY * 1j), "complex"),
    "wholly transparent": (np.dstack([BGR, GRAY * 0]), "transparent"),
    "strip": (np.zeros((1, 2000, 3), np.uint8), "2000x1"),
    "too many pixels": (make_bmp_with_declared_size(9000, 9000), "limit"),
    "far too many pixels": (make_bmp_with_declared_size(60_000, 60_000), "limit"),
    "NaN": (np.full((64, 64), np.nan), "NaN"),
    "two channels": (np.zeros((64, 64, 2), np.uint8), "shape"),
    "no image": (7, "got int"),
    "missing file": ("no-such-file.jpg", "cannot read"),
}


@pytest.mark.parametrize("case", VALID_IMAGES)
def test_every_image_format_matches_same_subject(client, case):
    assert client.identify("staff", VALID_IMAGES[case](), fpir=0.01).match.subject_id == SUBJECT_ID


@pytest.mark.parametrize("filename", ["사진.png", "Zoë é.png"])
def test_non_ascii_filenames_are_accepted(client, tmp_path, filename):
    (tmp_path / filename).write_bytes(encode_image(BGR))
    assert client.identify("staff", str(tmp_path / filename)).match.subject_id == SUBJECT_ID


@pytest.mark.parametrize("case", INVALID_IMAGES)
def test_invalid_image_error_states_cause(client, case):
    with assert_raises_reason(InvalidArgumentError, match=INVALID_IMAGES[case][1]):
        client.identify("staff", INVALID_IMAGES[case][0])


ALPHA_ENCODERS = {
    "PNG": encode_image,
    "16-bit PNG": lambda bgra: encode_image(bgra.astype(np.uint16) * 257),
    "WebP": lambda bgra: save_with_pillow(
        Image.fromarray(bgra[..., [2, 1, 0, 3]]), "WEBP", exact=True
    ),
    "TIFF": lambda bgra: save_with_pillow(Image.fromarray(bgra[..., [2, 1, 0, 3]]), "TIFF"),
    "Pillow": lambda bgra: Image.fromarray(bgra[..., [2, 1, 0, 3]]),
    "array": lambda bgra: bgra,
    "float array": lambda bgra: bgra / 255,
}


@pytest.mark.parametrize("case", ALPHA_ENCODERS)
def test_faces_under_transparent_pixels_are_not_detected(client, case):
    two_faces = cv2.cvtColor(np.hstack([load_photo(ENROLLED[0]), BGR]), cv2.COLOR_BGR2BGRA)
    two_faces[:, :180, 3] = 0
    results = client.identify_all("staff", ALPHA_ENCODERS[case](two_faces), fpir=0.01)
    assert [result.match.subject_id for result in results] == [SUBJECT_ID]
    two_faces[1:, :, 3] = 0
    with assert_raises_reason(NoFaceError):
        client.identify("staff", ALPHA_ENCODERS[case](two_faces))


@pytest.mark.parametrize(
    "malformed_photo",
    [np.zeros((2, 64, 64, 3)), np.full((64, 64), "x"), np.zeros(9), "missing.jpg"],
    ids=range(4),
)
def test_malformed_photo_does_not_fail_other_photos(client, gallery, malformed_photo):
    photos = client.enroll(gallery, "a", [malformed_photo, BGR]).photos
    assert [photo.status for photo in photos] == ["refused", "enrolled"]
    with assert_raises_reason(InvalidArgumentError, photos[0].reason):
        client.enroll(gallery, "a", [malformed_photo])


def test_banded_conversion_equals_whole_image_conversion(monkeypatch):
    translucent = np.dstack([BGR, GRAY])
    sources = (encode_image(translucent), translucent.astype(np.uint16) * 16)
    expected = [read_image(source) for source in sources]
    monkeypatch.setattr("standoff_models.imaging.files._BAND_PIXELS", 7 * 180)
    assert np.array_equal([read_image(source) for source in sources], expected)


def test_requests_exceeding_limits_are_rejected(client, gallery):
    for message_pattern, call in {
        "frames": lambda: client.identify("staff", [b"x"] * 257),
        "top_k": lambda: client.identify("staff", BGR, top_k=101),
        "fpir": lambda: client.identify("staff", BGR, fpir=0),
        "photos": lambda: client.enroll(gallery, "a", [b"x"] * 101),
        "subject_id": lambda: client.enroll(gallery, "a" * 257, BGR),
        "metadata": lambda: client.enroll(gallery, "a", BGR, metadata={"note": "x" * 70_000}),
        "NaN": lambda: client.import_templates(gallery, ["a"], make_unit_vectors(1) * np.nan),
        "zero": lambda: client.import_templates(gallery, ["a"], make_unit_vectors(1) * 0),
        "128": lambda: client.import_templates(gallery, ["a"], make_unit_vectors(1, dimension=512)),
    }.items():
        with assert_raises_reason(InvalidArgumentError, match=message_pattern):
            call()
    assert client.get_gallery(gallery).subjects == 0
