"""The current table definitions. `migrations` builds them in a database.

Names, metadata, templates and crops are stored only in `vault` and `slots`, where erasure can
overwrite them. Times are seconds since the Unix epoch.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

FORMAT_VERSION = "3"
metadata = MetaData()
_ID_TYPE = BigInteger().with_variant(Integer(), "sqlite")  # Only INTEGER aliases SQLite's rowid.


def _build_primary_key(name: str = "id") -> Column[int]:
    return Column(name, _ID_TYPE, primary_key=True, autoincrement=False)


def _build_column(name: str, column_type: Any = BigInteger) -> Column[Any]:
    return Column(name, column_type, nullable=False)


def _build_partial_index(name: str, *columns: str, condition: str) -> Index:
    return Index(name, *columns, sqlite_where=text(condition), postgresql_where=text(condition))


# Queries must repeat these predicates verbatim, or the planner will not use the partial indexes.
UNCHECKED_PREDICATE = "flaw IS NULL AND NOT imported"
FLAGGED_PREDICATE = "flaw <> ''"
_IS_REVIEW, _IS_SIGHTING = "expires_at > 0", "sighting_expires_at > 0"

counters = Table(
    "counters", metadata, Column("name", Text, primary_key=True), _build_column("value")
)
facts = Table(
    "facts", metadata, Column("name", Text, primary_key=True), _build_column("value", LargeBinary)
)
vault = Table("vault", metadata, _build_primary_key(), _build_column("data", LargeBinary))
slots = Table("slots", metadata, _build_primary_key(), _build_column("data", LargeBinary))
free_slots = Table(
    "free_slots",
    metadata,
    _build_primary_key(),
    _build_column("size"),
    Index("free_slots_by_size", "size"),
)

galleries = Table(
    "galleries",
    metadata,
    _build_primary_key(),
    _build_column("name", Text),
    _build_column("pseudonym", Text),
    _build_column("default_fpir", Double),
    _build_column("body_lifetime", Double),
    Column("expires_at", Double),
    Column("next_expiry", Double),  # lower bound on the expiry of its subjects and photos
    _build_column("revision"),  # the highest id allocated by a change to this gallery
    _build_column("stamp"),  # random; regenerated for each revision
    _build_column("review_seconds", Double),
    Column("deleted_by", Text),  # the deleting request, set while its rows are being purged
    _build_column("sighting_seconds", Double),
    _build_column("settings_revision"),  # an id, allocated whenever a setting changes
    Index("galleries_by_name", "name", unique=True),
)
# A database that is rolled back to an earlier copy reuses ids, but never stamps.
history = Table(
    "history",
    metadata,
    _build_primary_key("revision"),
    _build_column("gallery_id"),
    _build_column("stamp"),
    Index("history_by_gallery", "gallery_id"),
)
spaces = Table(
    "spaces",
    metadata,
    _build_primary_key(),
    _build_column("gallery_id"),
    _build_column("name", Text),
    _build_column("kind", Text),
    _build_column("ready", Boolean),
    _build_column("filled_to"),  # each photo with a crop and id <= this has a template in the space
    Index("spaces_by_name", "gallery_id", "name", unique=True),
)
subjects = Table(
    "subjects",
    metadata,
    _build_primary_key(),
    _build_column("gallery_id"),
    _build_column("digest", LargeBinary),  # keyed hash of the name
    _build_column("pseudonym", Text),
    _build_column("record_id"),  # in the vault: name and metadata; also the revision
    Column("expires_at", Double),
    Index("subjects_by_name", "digest", unique=True),
    Index("subjects_by_gallery", "gallery_id", "id"),
    _build_partial_index("subjects_by_expiry", "expires_at", condition="expires_at IS NOT NULL"),
)
aliases = Table(  # the pseudonyms of the subjects that were merged into `subject_id`
    "aliases",
    metadata,
    Column("pseudonym", Text, primary_key=True),
    _build_column("subject_id"),
    Index("aliases_by_subject", "subject_id"),
)
photos = Table(
    "photos",
    metadata,
    _build_primary_key(),  # also its crop's id in the vault, unless it was imported
    _build_column("subject_id"),
    _build_column("kind", Text),
    _build_column("digest", LargeBinary),  # SHA-256 of the upload; encrypted if the database is
    _build_column("imported", Boolean),
    Column("expires_at", Double),
    Column("flaw", Text),  # see `repositories.quality_flags`
    Column("matched_photo_id", BigInteger),  # the photo of another subject that caused the flag
    Index("photos_by_subject", "subject_id"),
    _build_partial_index("photos_by_expiry", "expires_at", condition="expires_at IS NOT NULL"),
    _build_partial_index("photos_unchecked", "id", condition=UNCHECKED_PREDICATE),
    _build_partial_index("photos_flagged", "id", condition=FLAGGED_PREDICATE),
)
templates = Table(
    "templates",
    metadata,
    _build_primary_key(),  # also its vector's id in the vault
    _build_column("space_id"),
    _build_column("subject_id"),
    _build_column("photo_id"),
    Index("templates_by_space", "space_id", "id"),
    Index("templates_by_photo", "photo_id"),
)
removals = Table(  # tombstones, which every replica applies to its index
    "removals",
    metadata,
    _build_primary_key(),
    _build_column("space_id"),
    _build_column("template_id"),
)
reviews = Table(  # see `repositories.matches`
    "reviews",
    metadata,
    _build_primary_key(),
    _build_column("gallery_id"),
    _build_column("subject_id"),
    _build_column("record_id"),  # a slot: the camera, the span, the score and the reviewer's note
    _build_column("camera", LargeBinary),  # keyed hash of the camera name
    _build_column("state", Text),
    _build_column("time", Double),  # when it was stored
    _build_column("expires_at", Double),  # of the review; 0 if the row is only a sighting
    Column("picture_id", BigInteger),  # a slot
    _build_column("recording", Boolean),
    _build_column("sort_key"),  # the start in whole seconds, then the low bits of the id
    _build_column("sighting_expires_at", Double),  # 0 if the row is only a review
    Index("reviews_by_subject", "subject_id", "sort_key"),
    _build_partial_index("reviews_by_gallery", "gallery_id", "id", condition=_IS_REVIEW),
    _build_partial_index(
        "reviews_by_state", "gallery_id", "state", "camera", "time", condition=_IS_REVIEW
    ),
    _build_partial_index("reviews_by_expiry", "expires_at", condition=_IS_REVIEW),
    _build_partial_index("sightings_by_gallery", "gallery_id", "id", condition=_IS_SIGHTING),
    _build_partial_index("sightings_by_start", "gallery_id", "sort_key", condition=_IS_SIGHTING),
    _build_partial_index("sightings_by_camera", "camera", "sort_key", condition=_IS_SIGHTING),
    _build_partial_index("sightings_by_expiry", "sighting_expires_at", condition=_IS_SIGHTING),
)
cameras = Table(
    "cameras",
    metadata,
    Column("gallery_id", BigInteger, primary_key=True, autoincrement=False),
    Column("name", Text, primary_key=True),
    _build_column("state", Text),
    _build_column("detail", Text),
    _build_column("reported_at", Double),
    Column("last_frame_at", Double),
)
outbox = Table(  # audit entries and erasure log lines of committed changes, awaiting delivery
    "outbox",
    metadata,
    _build_primary_key(),
    _build_column("change", Text),  # random change id
    _build_column("entry", Text),
    _build_column("erasures", Text),
)
receipts = Table(  # idempotency keys and the result of each one's first request
    "receipts",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    _build_column("time", Double),
    _build_column("result"),
    Index("receipts_by_time", "time"),
)
api_keys = Table(
    "api_keys",
    metadata,
    Column("handle", Text, primary_key=True),
    _build_column("name", Text),
    _build_column("hash", LargeBinary),
    _build_column("roles", Text),
    _build_column("galleries", Text),
    _build_column("rate_limit", Double),
    _build_column("revoked", Boolean),
    _build_column("deleted_galleries", Text),
    Index("api_keys_by_name", "name", unique=True),
)
audit = Table(
    "audit",
    metadata,
    _build_primary_key("sequence"),
    _build_column("time", Double),
    *(
        _build_column(name, Text)
        for name in (
            "key",
            "action",
            "gallery",
            "purpose",
            "outcome",
            "pseudonyms",
            "request_id",
            "hash",
        )
    ),
    Column("camera", Text),  # `camera` and `calls` are NULL in format 1 entries.
    Column("calls", BigInteger),
    Column("change", Text),  # `outbox.change`, for deduplicating deliveries
    Column("detail", Text),
    _build_partial_index("audit_by_change", "change", condition="change IS NOT NULL"),
)
audit_archives = Table(  # the last entry of each archive
    "audit_archives", metadata, _build_primary_key("sequence"), _build_column("hash", Text)
)
audit_runs = Table(  # `audit_runs` and `audit_terms` index the audit log: see `audit.index`.
    "audit_runs",
    metadata,
    _build_primary_key("last"),
    _build_column("first"),
    _build_column("earliest", Double),
    _build_column("latest", Double),
)
audit_terms = Table(
    "audit_terms",
    metadata,
    Column("term", Text, primary_key=True),
    Column("run", BigInteger, primary_key=True, autoincrement=False),
    _build_column("data", LargeBinary),
)
AUDIT_TABLES = (audit, audit_archives, audit_runs, audit_terms)
