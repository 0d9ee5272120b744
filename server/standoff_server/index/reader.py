"""Read-only access to the `IndexManager`'s indexes from another process.

Templates are never sent over the connection. The reader maps the manager's memory, and requests a
new layout only when an index is older than the gallery or its segments have been replaced.
"""

from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from standoff_models.arrays import Floats
from standoff_models.calibration.cameras import CameraObservation
from standoff_server.errors import ServiceError
from standoff_server.index.segments import GpuSearch, Segment
from standoff_server.index.views import IndexLayout, IndexStatus, IndexView

if TYPE_CHECKING:
    from standoff_server.store.repositories.galleries import GalleryRecord, SpaceRecord

LAYOUT_REQUEST = "layout"
CAMERA_MEANS_REQUEST, CAMERA_UPDATE_REQUEST = "camera means", "camera update"


class IndexReader:
    """The client end of a connection to the `IndexManager`. Not thread-safe."""

    def __init__(self, connection: Connection, gpu_search: GpuSearch | None = None) -> None:
        self._connection, self._gpu_search = connection, gpu_search
        self._layouts: dict[int, IndexLayout] = {}

    def get_view(self, gallery: GalleryRecord, space: SpaceRecord) -> IndexView:
        """Return a view of the index of `space` with every change up to `gallery`'s revision."""
        layout = self._layouts.get(space.id)
        if layout is None or layout.status.stamp != gallery.stamp or layout.outdated:
            layout = self._refresh_layout(gallery, space)
        return IndexView(layout, lambda: self._refresh_layout(gallery, space), self._gpu_search)

    def _send_request(self, *request: object) -> Any:
        self._connection.send(request)
        response = self._connection.recv()
        if isinstance(response, Exception):
            raise response
        return response

    def _refresh_layout(self, gallery: GalleryRecord, space: SpaceRecord) -> IndexLayout:
        self._layouts = {
            space_id: layout for space_id, layout in self._layouts.items() if not layout.outdated
        }
        cached = self._layouts.get(space.id)
        cached_version = cached.version if cached else None
        if response := self._send_request(LAYOUT_REQUEST, gallery, space, cached_version):
            version, shapes = response
            status, *segments = self._receive_buffers(
                [IndexStatus, *(partial(Segment, shape) for shape in shapes)]
            )
            self._layouts[space.id] = IndexLayout(status, version, tuple(segments))
        return self._layouts[space.id]

    def _receive_buffers(self, factories: list[Callable[[Connection], Any]]) -> list[Any]:
        """Receive one buffer with each of `factories`.

        An error is raised only after all have run, because an unread handle would be mistaken for
        part of a later response.
        """
        received, last_error = [], None
        for factory in factories:
            try:
                received.append(factory(self._connection))
            except ServiceError as error:
                last_error = error
        if last_error:
            raise last_error
        return received

    def get_camera_means(self, cameras: Sequence[tuple[str, str]]) -> list[Floats | None]:
        """Return the mean face template of each of `cameras`, which all workers share."""
        means: list[Floats | None] = self._send_request(CAMERA_MEANS_REQUEST, cameras)
        return means

    def add_camera_observations(self, observations: Sequence[CameraObservation]) -> None:
        self._send_request(CAMERA_UPDATE_REQUEST, observations)

    def close(self) -> None:
        self._layouts.clear()
        self._connection.close()
