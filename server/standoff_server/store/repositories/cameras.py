"""The last reported state of each camera, for each gallery that it searches."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select, update

from standoff_server.store.db.schema import cameras, galleries
from standoff_server.store.repositories.galleries import GalleryRecord, build_unexpired_filter


@dataclass(frozen=True)
class CameraReport:
    name: str
    state: str
    detail: str
    reported_at: float
    last_frame_at: float | None


def save_report(
    connection: Connection, gallery_names: Collection[str], report: CameraReport
) -> None:
    """Store `report` for those of `gallery_names` that exist. A None keeps the stored value."""
    values = {name: value for name, value in vars(report).items() if value is not None}
    query = select(galleries.c.id).where(galleries.c.name.in_(gallery_names))
    for gallery_id in connection.scalars(query).all():
        condition = (cameras.c.gallery_id == gallery_id) & (cameras.c.name == report.name)
        if not connection.execute(update(cameras).where(condition).values(values)).rowcount:
            connection.execute(insert(cameras).values(gallery_id=gallery_id, **values))


def list_reports(connection: Connection, now: float) -> list[tuple[str, CameraReport]]:
    """Return the gallery name and last report of each camera of the galleries that exist `now`."""
    query = select(galleries.c.name, cameras).where(
        galleries.c.id == cameras.c.gallery_id,
        galleries.c.deleted_by.is_(None),
        build_unexpired_filter(galleries, now),
    )
    return [(row[0], CameraReport(*row[2:])) for row in connection.execute(query)]


def delete_report(connection: Connection, gallery: GalleryRecord, camera: str) -> bool:
    """Delete the camera's report, and return whether there was one."""
    condition = (cameras.c.gallery_id == gallery.id) & (cameras.c.name == camera)
    return bool(connection.execute(delete(cameras).where(condition)).rowcount)
