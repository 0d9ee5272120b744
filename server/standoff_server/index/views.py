"""Lock-free search of an index, from the process that owns it or from any other."""

from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import override

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.matching.galleries import Hits, Ids, TemplateIndex
from standoff_server.index.memory import PAGE_SIZE, SharedMemoryBuffer
from standoff_server.index.segments import MAX_SHORTLIST_LENGTH, GpuSearch, Segment, SegmentFormat

NO_STAMP = -1
MAX_COUNTED_SUBJECTS = 1000  # Above this, a decision depends only on the template count.
# Rows to score exactly, in addition to two per requested subject. Quantized scores are approximate,
# so packed segments share a longer shortlist, which contains exact search's rank-1 subject and
# nearly all of the others.
_EXTRA_FLAT_ROWS, _EXTRA_PACKED_ROWS = 8, 320
_QUERY_BATCH_SIZE = 32  # a larger batch is no faster, and uses more memory


class IndexStatus:
    """The state that an index's owner publishes to its readers through shared memory."""

    def __init__(self, connection: Connection | None = None) -> None:
        self.buffer = SharedMemoryBuffer(PAGE_SIZE, connection)
        self._values = self.buffer.bytes.data.cast("q")
        if connection is None:
            self.stamp = NO_STAMP

    @property
    def stamp(self) -> int:
        """The stamp of the gallery revision that the index reflects exactly, or NO_STAMP."""
        return self._values[0]

    @stamp.setter
    def stamp(self, stamp: int) -> None:
        self._values[0] = stamp

    @property
    def version(self) -> int:
        """The version of the segment list. It changes before a dropped segment is wiped."""
        return self._values[1]

    @version.setter
    def version(self, version: int) -> None:
        self._values[1] = version

    @property
    def subject_count(self) -> int:
        return self._values[2]

    @subject_count.setter
    def subject_count(self, count: int) -> None:
        self._values[2] = count


@dataclass(frozen=True)
class IndexLayout:
    """One version of an index's segment list."""

    status: IndexStatus
    version: int
    segments: tuple[Segment, ...]

    @property
    def outdated(self) -> bool:
        return self.status.version != self.version


class IndexView(TemplateIndex):
    """A read-only view of one space's index. A read is retried if the layout changes during it."""

    def __init__(
        self,
        layout: IndexLayout,
        refresh_layout: Callable[[], IndexLayout],
        gpu_search: GpuSearch | None = None,
    ) -> None:
        self._layout, self._refresh_layout, self._gpu_search = layout, refresh_layout, gpu_search

    def _read_segments[T](self, read: Callable[..., T], *arguments: object) -> T:
        """Call `read` on the non-empty segments, retrying until the layout stays current."""
        while True:
            layout = self._layout
            if not layout.outdated:
                segments = [segment for segment in layout.segments if segment.live_count]
                try:
                    result = read(segments, *arguments)
                except Exception:
                    if not layout.outdated:  # Otherwise `read` saw a segment being freed.
                        raise
                else:
                    if not layout.outdated:
                        return result
            self._layout = self._refresh_layout()

    @property
    @override
    def template_count(self) -> int:
        return self._read_segments(lambda segments: sum(segment.live_count for segment in segments))

    @property
    @override
    def subject_count(self) -> int:
        """The number of subjects with a template, capped at MAX_COUNTED_SUBJECTS."""
        return self._read_segments(lambda _: self._layout.status.subject_count)

    @override
    def search(self, templates: Floats, count: int) -> list[Hits]:
        queries = np.ascontiguousarray(templates, np.float32)
        results = []
        for start in range(0, len(queries), _QUERY_BATCH_SIZE):
            batch = queries[start : start + _QUERY_BATCH_SIZE]
            results += self._read_segments(self._search_segments, batch, count)
        return results

    def _search_segments(self, segments: list[Segment], queries: Floats, count: int) -> list[Hits]:
        if not segments:
            no_ids = np.empty(0, np.int64)
            return [Hits(no_ids, no_ids, queries[:0], np.empty(0, np.float32))] * len(queries)
        packed_rows = sum(segment.row_count for segment in segments if segment.packed)
        segment_hits, length = [], 2 * count + _EXTRA_FLAT_ROWS
        gpu_search = self._prefetch_gpu_shortlists(segments, queries, length)
        for segment in segments:
            extra_rows = 0
            if segment.shape.format is SegmentFormat.CODES:
                extra_rows = _EXTRA_PACKED_ROWS * segment.row_count // packed_rows
            segment_hits.append(
                segment.search_subjects(queries, count, length + extra_rows, gpu_search)
            )
        if len(segment_hits) == 1:
            return segment_hits[0]
        return [
            _concatenate_hits(query_hits).select_best_per_subject(count)
            for query_hits in zip(*segment_hits, strict=True)
        ]

    def _prefetch_gpu_shortlists(
        self, segments: list[Segment], queries: Floats, length: int
    ) -> GpuSearch | None:
        """Search all GPU segments in one request, and return a search that reuses the result."""
        gpu_search = self._gpu_search
        keys = tuple(
            segment.shape.key for segment in segments if segment.shape.format is SegmentFormat.GPU
        )
        if gpu_search is None or not keys or length > MAX_SHORTLIST_LENGTH:
            return gpu_search
        shortlists = gpu_search(keys, queries, length)

        def search_segment(segment_keys: tuple[int, ...], subset: Floats, count: int) -> Ids:
            if subset is queries:
                return shortlists[:, [keys.index(key) for key in segment_keys]]
            return gpu_search(segment_keys, subset, count)

        return search_segment

    @override
    def get_subject_templates(self, hits: Hits) -> tuple[Ids, Floats]:
        by_segment = self._read_segments(
            lambda segments: [segment.get_subject_templates(hits.subjects) for segment in segments]
        )
        subjects, vectors = zip((hits.subjects[:0], hits.vectors[:0]), *by_segment, strict=True)
        return np.concatenate(subjects), np.concatenate(vectors)


def _concatenate_hits(segment_hits: tuple[Hits, ...]) -> Hits:
    columns = zip(*(vars(hits).values() for hits in segment_hits), strict=True)
    return Hits(*map(np.concatenate, columns))


_EMPTY_LAYOUT = IndexLayout(IndexStatus(), 0, ())
EMPTY_VIEW = IndexView(_EMPTY_LAYOUT, lambda: _EMPTY_LAYOUT)
