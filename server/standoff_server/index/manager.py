"""The owner of each template space's index: it syncs them with the database and serves readers."""

import logging
import threading
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from standoff_models.calibration.cameras import CameraMeans
from standoff_server.errors import DatabaseUnavailableError, ServiceError
from standoff_server.index import snapshots
from standoff_server.index.memory import SharedMemoryBuffer, raise_open_file_limit
from standoff_server.index.reader import (
    CAMERA_MEANS_REQUEST,
    CAMERA_UPDATE_REQUEST,
)
from standoff_server.index.segments import SegmentFormat
from standoff_server.index.space_index import GpuSegments, RevisionToken, SpaceIndex
from standoff_server.index.views import NO_STAMP, IndexLayout
from standoff_server.store.repositories import galleries, templates
from standoff_server.store.repositories.galleries import GalleryRecord, SpaceRecord
from standoff_server.store.store import Store

log = logging.getLogger(__name__)
_FIRST_PAGE_ROWS = 256  # used until the template dimension is known
_PAGE_ELEMENTS = 2**20  # vector elements per database read


class IndexManager:
    """Owns the indexes, in the API process. Workers search them through an `IndexReader`."""

    def __init__(self, store: Store, data_directory: Path, gpu: GpuSegments | None = None) -> None:
        raise_open_file_limit()
        self._store, self._data_directory = store, data_directory
        self._camera_means = CameraMeans()
        self._gpu = gpu
        self._indexes = snapshots.consume_snapshots(
            data_directory, store.vault, lambda: SpaceIndex(self._gpu)
        )

    def connect_reader(self) -> Connection:
        """Return a connection for an `IndexReader`. A thread serves it until the reader closes."""
        manager_end, reader_end = Pipe()
        threading.Thread(
            target=self._serve_reader, args=(manager_end,), name="index", daemon=True
        ).start()
        return reader_end

    def _serve_reader(self, connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):
            while True:
                # `buffers` stays referenced until the next request, so the reader can map them.
                response, buffers = self._handle_request(*connection.recv())
                connection.send(response)
                for buffer in buffers:
                    buffer.send_handle(connection)

    def _handle_request(
        self, request_type: str, *arguments: Any
    ) -> tuple[object, list[SharedMemoryBuffer]]:
        """Return the response to a reader's request, and the buffers to send after it."""
        try:
            if request_type == CAMERA_MEANS_REQUEST:
                return self._camera_means.get_means(*arguments), []
            if request_type == CAMERA_UPDATE_REQUEST:
                self._camera_means.add_observations(*arguments)
                return None, []
            gallery, space, cached_version = arguments
            layout = self.get_layout(gallery, space)
        except ServiceError as error:
            return error, []
        except Exception as error:  # Other exception types may not be picklable.
            log.exception("the index failed")
            return ServiceError(f"the index failed: {type(error).__name__}"), []
        if layout.version == cached_version:
            return None, []
        buffers = [layout.status.buffer, *(segment.buffer for segment in layout.segments)]
        return (layout.version, [segment.shape for segment in layout.segments]), buffers

    def get_layout(self, gallery: GalleryRecord, space: SpaceRecord) -> IndexLayout:
        """Sync the index of `space` if it is stale, and return its segments."""
        # On a single server, writers update the index before they respond, so a search need not
        # block on one. On a shared database the change may be another replica's, so it must block.
        while True:
            index = self._sync_space(gallery, space, blocking=self._store.database.shared)
            layout = index.layout
            if index.verified and not layout.outdated:  # Otherwise it was cleared concurrently.
                return layout

    def sync_gallery(self, gallery: GalleryRecord, served_spaces: Collection[str]) -> None:
        """Sync and compact the index of each ready space that is named in `served_spaces`."""
        for space in gallery.spaces.values():
            if space.ready and space.name in served_spaces:
                self._sync_space(gallery, space, blocking=True).compact_segments()

    def _sync_space(
        self, gallery: GalleryRecord, space: SpaceRecord, *, blocking: bool
    ) -> SpaceIndex:
        index = self._indexes.get(space.id) or self._indexes.setdefault(
            space.id, SpaceIndex(self._gpu)
        )
        index.gallery_name = gallery.name
        is_stale = index.status.stamp != gallery.stamp
        if is_stale and index.write_lock.acquire(blocking=blocking or not index.verified):
            try:
                if index.status.stamp != gallery.stamp and not index.closed:
                    self._advance_revision(index, gallery, space)
            except BaseException:
                # The change may still be acknowledged, so searches must block until it is applied.
                index.status.stamp, index.verified = NO_STAMP, False
                raise
            finally:
                index.write_lock.release()
        return index

    def _advance_revision(
        self, index: SpaceIndex, cached_gallery: GalleryRecord, space: SpaceRecord
    ) -> None:
        """Bring `index` to the gallery's latest revision.

        Ids are reused after a database rollback. Rows are therefore added only to an index whose
        newest revision is in the database's history, and kept only if their own revision still is.
        """
        lookups = self._store.database.lookups
        gallery = galleries.get_gallery(lookups, cached_gallery.name)
        space_ids = [record.id for record in gallery.spaces.values()]
        if gallery.id == cached_gallery.id and space.id in space_ids:
            if index.status.stamp == gallery.stamp:
                return
            if index.newest_revision and not galleries.has_revision(
                lookups, *index.newest_revision
            ):
                log.warning("the database was rolled back: rebuilding index %d", space.id)
                index.clear()
            index.status.stamp = NO_STAMP
            index.newest_revision = RevisionToken(gallery.revision, gallery.stamp)
            self._apply_changes(index, space, gallery.revision)
            if galleries.has_revision(lookups, *index.newest_revision):
                index.revision, index.verified = gallery.revision, True
                index.status.stamp = gallery.stamp
                return
        index.clear()
        galleries.get_gallery(lookups, cached_gallery.name)  # Raises if the gallery was deleted.
        raise DatabaseUnavailableError(
            f"gallery {cached_gallery.name!r} was replaced during the call"
        )

    def _apply_changes(self, index: SpaceIndex, space: SpaceRecord, revision: int) -> None:
        """Apply the insertions and removals between `index.revision` and `revision`."""
        # Resume after the last indexed row, so that a retry after a failure adds no duplicates.
        after_id, limit = max(index.revision, index.last_id), _FIRST_PAGE_ROWS
        had_segments = bool(index.segments)
        while True:
            with self._store.database.begin_read() as connection:
                rows = self._store.templates.list_templates(
                    connection, space, after_id, revision, limit
                )
            if len(rows.ids):
                index.append_rows(rows)
            if len(rows.ids) < limit:
                break
            after_id, limit = int(rows.ids[-1]), max(1, _PAGE_ELEMENTS // rows.vectors.shape[1])
            if index.tail_is_full:
                index.compact_segments()
        if had_segments:
            lookups = self._store.database.lookups
            index.remove_templates(
                templates.list_removed_template_ids(lookups, space, index.revision, revision)
            )

    def list_space_ids(self) -> set[int]:
        """Return the ids of the spaces that have an index."""
        return set(self._indexes)

    def list_gallery_devices(self) -> dict[str, str]:
        """Return, by gallery name, "cuda" if a GPU scans most of its templates, or else "cpu"."""
        gpu_majorities: Counter[str] = Counter()
        for index in list(self._indexes.values()):
            gpu_majorities[index.gallery_name] += sum(
                segment.live_count * (1 if segment.shape.format is SegmentFormat.GPU else -1)
                for segment in index.segments
            )
        return {
            name: "cuda" if majority > 0 else "cpu"
            for name, majority in gpu_majorities.items()
            if name
        }

    def drop_indexes(self, space_ids: Iterable[int]) -> None:
        """Close the indexes of `space_ids`, which wipes their memory."""
        for space_id in space_ids:
            if index := self._indexes.pop(space_id, None):
                index.close()

    def save_snapshots(self) -> None:
        """Write snapshots for the next start, unless replicas share the database."""
        if not self._store.database.shared:
            snapshots.save_snapshots(self._data_directory, dict(self._indexes), self._store.vault)

    def close(self) -> None:
        self.drop_indexes(self.list_space_ids())
