"""Detection of each table column's role from the header row."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from standoff.errors import InvalidArgumentError
from standoff.watchlist.rows import WatchlistOptions

# Patterns match casefolded names without spaces or punctuation, in order of priority.
_ID_PATTERNS = (
    *("subjectid", "id", "personid", "subject", "person"),
    r"(employee|emp|staff|personnel|person|worker|member|student|user|id)(id|number|num|no|nr|code)",
    r"(badge|card)(id|number|num|no|nr)",
)
_IMAGE_PATTERNS = (
    *("imagepath", "image", "photopath", "photo", "path", "filepath", "filename", "file"),
    r"(photo|photograph|image|picture|portrait|headshot)s?(path|file|filename|name)?",
    r"(video|clip)s?(path|file|filename|name)?",
)
_EXPIRY_PATTERN = r"expires(at|on)?|(expiry|expiration)(date)?|valid(until|to|through)"
_BOX_FIELDS = ("x", "y", "width", "height")


@dataclass(frozen=True)
class ColumnMapping:
    """The header's names, and the column indices of the subject ID, photos and expiry."""

    names: list[str]
    subject: int
    images: dict[int, list[int]]  # photo column index -> indices of its bounding box columns
    expiry: int | None

    @property
    def metadata(self) -> list[int]:
        boxes = (column for box in self.images.values() for column in box)
        used = {self.subject, self.expiry, *self.images, *boxes}
        return [column for column in range(len(self.names)) if column not in used]

    def __str__(self) -> str:
        columns_by_role = {
            "ids": [self.subject],
            "photos": list(self.images),
            "boxes": [column for box in self.images.values() for column in box],
            "expiry": [] if self.expiry is None else [self.expiry],
            "metadata": [column for column in self.metadata if self.names[column]],
        }
        return "; ".join(
            f"{role} from {', '.join(self.names[column] for column in columns)}"
            for role, columns in columns_by_role.items()
            if columns
        )


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).replace("#", "no")).casefold()


def _find_matching_columns(keys: Sequence[str], patterns: Sequence[str]) -> list[int]:
    """Return the indices of the `keys` that match the first pattern with any match."""
    for pattern in patterns:
        if columns := [index for index, key in enumerate(keys) if re.fullmatch(pattern, key)]:
            return columns
    return []


def _find_named_columns(names: Sequence[str], name: str) -> list[int]:
    """Return the indices of the columns called `name`, preferring exact to normalized matches."""
    exact_matches = [index for index, header in enumerate(names) if header == name]
    return exact_matches or [
        index
        for index, header in enumerate(names)
        if header and _normalize_name(header) == _normalize_name(name)
    ]


def _require_single_column(names: Sequence[str], columns: Sequence[int], flag: str) -> int:
    if len(columns) > 1:
        choices = " and ".join(repr(names[column]) for column in columns)
        raise InvalidArgumentError(f"columns {choices} both match; choose one with {flag}")
    return columns[0]


def _find_image_columns(keys: Sequence[str]) -> list[int]:
    """Return the highest-priority photo column and every numbered one, such as "Photo 2"."""
    unnumbered = [re.sub(r"(no)?\d+", "", key) for key in keys]
    numbered = [
        index
        for index, key in enumerate(unnumbered)
        if key != keys[index] and re.fullmatch("|".join(_IMAGE_PATTERNS), key)
    ]
    return sorted({*_find_matching_columns(unnumbered, _IMAGE_PATTERNS), *numbered})


def _find_box_columns(keys: Sequence[str], photo_number: int) -> list[int]:
    """Return the box columns of the 1-based `photo_number`: x, y, width and height, or `box`.

    Columns for photos after the first carry the number as a suffix, such as `box 2`.
    """
    suffix_pattern = "1?" if photo_number == 1 else str(photo_number)
    parts = [
        _find_matching_columns(keys, [f"(face|box)?{part}{suffix_pattern}"]) for part in _BOX_FIELDS
    ]
    if all(parts):
        return [columns[0] for columns in parts]
    return _find_matching_columns(keys, [f"(face|bounding|b)?box{suffix_pattern}"])[:1]


def parse_header(names: list[str], options: WatchlistOptions) -> ColumnMapping | None:
    """Map the cells `names` to column roles, or return None if they are not a header row."""
    keys = [_normalize_name(name) for name in names]
    id_columns = (
        _find_named_columns(names, options.id_column)
        if options.id_column
        else _find_matching_columns(keys, _ID_PATTERNS)
    )
    named_images = [_find_named_columns(names, name) for name in options.image_columns]
    images = (
        [index for columns in named_images for index in columns]
        if named_images
        else _find_image_columns(keys)
    )
    if not id_columns or not images or not all(named_images):
        return None
    for name in names:
        if name and names.count(name) > 1:
            raise InvalidArgumentError(f"duplicate column {name!r} in the header")
    if options.expiry_column:
        expiry_columns = _find_named_columns(names, options.expiry_column)
        if not expiry_columns:
            raise InvalidArgumentError(
                f"--expiry-column must be one of {names}, got {options.expiry_column!r}"
            )
    else:
        expiry_columns = _find_matching_columns(keys, [_EXPIRY_PATTERN])
    return ColumnMapping(
        names,
        _require_single_column(names, id_columns, "--id-column"),
        {
            column: _find_box_columns(keys, photo_number)
            for photo_number, column in enumerate(images, 1)
        },
        _require_single_column(names, expiry_columns, "--expiry-column")
        if expiry_columns
        else None,
    )
