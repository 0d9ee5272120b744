"""The format-independent representation of a watchlist."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from standoff.video import VIDEO_SUFFIXES

_PHOTO_SUFFIXES = (
    ".avif", ".bmp", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif",
    ".tiff", ".webp",
)  # fmt: skip


def is_clip_name(name: str) -> bool:
    return name.lower().endswith(tuple(VIDEO_SUFFIXES))


def is_photo_name(name: str) -> bool:
    """Return whether `name` is that of a photo, or of a clip to take photos from."""
    return name.lower().endswith(_PHOTO_SUFFIXES) or is_clip_name(name)


@dataclass(frozen=True)
class WatchlistOptions:
    """User-specified parsing options. An unset option is detected from the source."""

    encoding: str | None = None
    layout: str | None = None  # of a directory or zip: "flat" or "folders"
    sheet: str | None = None
    id_column: str | None = None
    image_columns: Sequence[str] = ()
    expiry_column: str | None = None
    date_order: str | None = None  # "dmy" or "mdy"


@dataclass(frozen=True)
class WatchlistRow:
    """One photo or clip of one subject, or the parse error for one part of the source."""

    location: str  # a line number, or a path within the directory or zip
    subject_id: str
    image: str
    read_image: Callable[[], bytes] = bytes
    metadata: dict[str, str] = field(default_factory=dict)  # An empty value clears its field.
    expires_at: datetime | None = None  # None if the source has no such column
    box: tuple[float, ...] | None = None
    error: str = ""
    has_unknown_id: bool = False  # The error makes the ID unreadable, so it may be any subject's.
    subdirectories: tuple[str, ...] = ()  # between the subject's directory and the photo


@dataclass
class Watchlist:
    rows: list[WatchlistRow]
    summary: str  # how the source was interpreted, for the user to check
    # Possible subject IDs in the unparsed parts of the source, mapped to their locations.
    mentions: dict[str, str] = field(default_factory=dict)
