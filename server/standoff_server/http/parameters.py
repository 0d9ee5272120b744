"""The parameter and body types that the routes share."""

from datetime import UTC, datetime
from typing import Annotated, Literal
from urllib.parse import unquote

from fastapi import Path, Query
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field

from standoff.inputs import NEVER

_MAX_ID = 2**63 - 1
_MAX_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC)  # representable in any time zone
# Clients normalize the path segments "." and "..". No name contains a tab, so it is unambiguous.
_DOT_SEGMENT_SUFFIX = "\t"


def _decode_path_segment(segment: str) -> str:
    """Percent-decode a name, and remove a `_DOT_SEGMENT_SUFFIX`."""
    try:
        name = unquote(segment, errors="strict")
    except UnicodeDecodeError:
        raise ValueError("must be percent-encoded UTF-8") from None
    stem = name.removesuffix(_DOT_SEGMENT_SUFFIX)
    return stem if stem in (".", "..") else name


def _validate_timestamp(timestamp: datetime) -> datetime:
    if not NEVER <= timestamp <= _MAX_TIMESTAMP:
        raise ValueError(f"must be in the years 1970 to 9998, got {timestamp.isoformat()}")
    return timestamp


PathName = Annotated[
    str,
    Path(description="Percent-encoded, including slashes. Append %09 to the names . and .."),
    AfterValidator(_decode_path_segment),
]
PathId = Annotated[int, Path(ge=0, le=_MAX_ID)]
PageToken = Annotated[
    int, Query(ge=0, le=_MAX_ID, description="The previous page's `next_page_token`.")
]
Revision = Annotated[
    int,
    Field(ge=0, le=_MAX_ID, description="Unless 0, fail with REVISION_MISMATCH if it has changed."),
]
PageSize = Annotated[int, Query(ge=1, le=1000)]
Timestamp = Annotated[AwareDatetime, AfterValidator(_validate_timestamp)]
ModalityName = Literal["face", "body", "thermal", "thermal_to_thermal", "polarimetric"]


class StrictRequestModel(BaseModel):
    """A request model that rejects unknown fields, so a misspelled one is not silently ignored."""

    model_config = ConfigDict(extra="forbid")


class ExpiryModel(StrictRequestModel):
    """A request body with an optional expiry."""

    expires_at: Timestamp | None = Field(
        None, description="Null removes the expiry; absent keeps it."
    )

    @property
    def expiry(self) -> datetime | None:
        """`expires_at` in the SDK's convention: `NEVER` for null, None for absent."""
        if self.expires_at is None and "expires_at" in self.model_fields_set:
            return NEVER
        return self.expires_at


class EventFilters(StrictRequestModel):
    """The query parameters that the lists of reviews, sightings and audit entries share."""

    subject_id: str = ""
    camera: str = ""
    since: Timestamp | None = None
    until: Timestamp | None = None


class PagedEventFilters(EventFilters):
    """`EventFilters`, and the page to return."""

    page_token: PageToken = 0
    page_size: PageSize = 100
