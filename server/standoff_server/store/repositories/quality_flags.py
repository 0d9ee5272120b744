"""Quality flags of stored photos: a reason code, `NO_DEFECT`, or NULL if not yet checked."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, exists, select, text, update

from standoff_server.store.db.database import Database
from standoff_server.store.db.schema import FLAGGED_PREDICATE, photos

NO_DEFECT = ""
MISFILED = "MISFILED"


class QualityFlag(NamedTuple):
    reason: str
    matched_photo_id: int | None = None  # for MISFILED, the other subject's photo


def set_quality_flags(connection: Connection, flags_by_photo_id: Mapping[int, QualityFlag]) -> None:
    rows = [
        {"photo_id": photo_id, "flaw": flag.reason, "matched_photo_id": flag.matched_photo_id}
        for photo_id, flag in flags_by_photo_id.items()
    ]
    if rows:
        connection.execute(update(photos).where(photos.c.id == bindparam("photo_id")), rows)


def reset_orphaned_flags(database: Database) -> None:
    """Mark as unchecked each misfiled photo whose matched photo has been erased."""
    matched = photos.alias("matched")
    is_orphaned = (
        text(FLAGGED_PREDICATE),
        photos.c.matched_photo_id.is_not(None),
        ~exists().where(matched.c.id == photos.c.matched_photo_id),
    )
    with database.begin_read() as connection:
        if not connection.execute(select(photos.c.id).where(*is_orphaned).limit(1)).first():
            return
    with database.begin_write() as connection:
        connection.execute(
            update(photos).where(*is_orphaned).values(flaw=None, matched_photo_id=None)
        )


def list_owner_ids(connection: Connection, photo_ids: list[int]) -> list[int]:
    """Return the row ids of the subjects that have any of `photo_ids`."""
    query = select(photos.c.subject_id).where(photos.c.id.in_(photo_ids)).distinct()
    return list(connection.scalars(query))
