"""The writable index of one template space: append, remove, merge and pack."""

import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from standoff_models.matching.galleries import Ids
from standoff_server.index.segments import Segment, SegmentFormat, SegmentShape
from standoff_server.index.views import MAX_COUNTED_SUBJECTS, NO_STAMP, IndexLayout, IndexStatus
from standoff_server.store.repositories.templates import StoredTemplates

# Sizes are in vector elements (rows times dimension), since time and memory scale with those.
MIN_PACKED_ELEMENTS = 20_000 * 128  # below this, an exact scan is a small part of a call
MAX_SEGMENT_ELEMENTS = 260_000 * 128  # a merge holds twice this, at two bytes per element
_MIN_PACKED_ROWS = 2048  # with fewer, the shortlist would be a large part of the segment
_MIN_SEGMENT_ROW_LIMIT = 16_384  # every segment lengthens the shortlist, whatever its dimension
_INITIAL_CAPACITY = 4
_MAX_REMOVED_FRACTION = 0.25
_layout_versions = itertools.count(1)  # shared by all indexes, so that versions are unique


class RevisionToken(NamedTuple):
    """A gallery revision. The random stamp distinguishes equal revisions of diverged histories."""

    revision: int
    stamp: int


class GpuSegments(Protocol):
    """The GPU copies of packed segments."""

    def load_segment(self, segment: Segment) -> bool:
        """Upload `segment`. Return False if it does not fit."""

    def erase_rows(self, segment: Segment, rows: Ids) -> None: ...

    def free_segment(self, segment: Segment) -> None: ...


class SpaceIndex:
    """A list of segments. Writes hold `write_lock`; packing is slow, and runs without it."""

    def __init__(self, gpu: GpuSegments | None = None) -> None:
        self.status = IndexStatus()
        self.status.version = next(_layout_versions)
        self.layout = IndexLayout(self.status, self.status.version, ())
        self.revision = 0  # every change up to this revision is applied
        self.newest_revision: RevisionToken | None = None  # no change after this one is applied
        self.verified = False  # whether it has synced since creation, a restore or a failed sync
        self.closed = False
        self.gallery_name = ""
        self.write_lock = threading.RLock()
        self._compaction_lock = threading.Lock()
        self._packing_sources: Sequence[Segment] = ()
        self._gpu = gpu
        self.packed_format = SegmentFormat.GPU if gpu else SegmentFormat.CODES

    @property
    def segments(self) -> tuple[Segment, ...]:
        return self.layout.segments

    @property
    def template_count(self) -> int:
        return sum(segment.live_count for segment in self.segments)

    @property
    def is_large(self) -> bool:
        """Whether the index is large enough to be packed, and to be saved at shutdown."""
        template_count = self.template_count
        return any(
            template_count >= max(_MIN_PACKED_ROWS, MIN_PACKED_ELEMENTS // segment.shape.dimension)
            for segment in self.segments[:1]
        )

    @property
    def last_id(self) -> int:
        return max((int(tail.ids[tail.row_count - 1]) for tail in self.segments[-1:]), default=0)

    @property
    def tail_is_full(self) -> bool:
        return any(
            not tail.packed and tail.row_count >= _compute_row_limit(tail)
            for tail in self.segments[-1:]
        )

    def _publish_layout(self, segments: Sequence[Segment]) -> None:
        """Replace the segment list, and wipe the dropped segments, which readers may still map."""
        old_segments, version = self.segments, next(_layout_versions)
        self.layout = IndexLayout(self.status, version, tuple(segments))
        self.status.version = version
        for segment in old_segments:
            if segment not in segments:
                self._discard_segment(segment)

    def _discard_segment(self, segment: Segment) -> None:
        segment.buffer.wipe_contents()
        if gpu := self._get_gpu(segment):
            gpu.free_segment(segment)

    def _get_gpu(self, segment: Segment) -> GpuSegments | None:
        return self._gpu if segment.shape.format is SegmentFormat.GPU else None

    def _upload_segment(self, segment: Segment) -> Segment:
        """Upload a GPU segment and return it. If it does not fit, return a copy for the CPU."""
        gpu = self._get_gpu(segment)
        if gpu and segment.row_count and not gpu.load_segment(segment):
            return Segment.merge_segments([segment], SegmentFormat.CODES)
        return segment

    def _remove_from_segment(self, segment: Segment, ids: Ids) -> bool:
        """Overwrite the templates of `ids` that are in `segment`. Return whether any were."""
        rows = segment.remove_templates(ids)
        if len(rows) and (gpu := self._get_gpu(segment)):
            gpu.erase_rows(segment, rows)
        return bool(len(rows))

    def restore_segments(self, segments: Sequence[Segment], token: RevisionToken) -> None:
        """Replace the contents with a snapshot's `segments`, which are at revision `token`."""
        with self.write_lock:
            self._publish_layout([self._upload_segment(segment) for segment in segments])
            self._update_subject_count()
            self.revision, self.newest_revision = token.revision, token

    def clear(self) -> None:
        with self.write_lock:
            self.status.stamp, self.verified = NO_STAMP, False
            self.revision, self.newest_revision = 0, None
            self._publish_layout(())
            self._update_subject_count()

    def close(self) -> None:
        with self.write_lock:
            self.closed = True
            self.clear()

    def append_rows(self, rows: StoredTemplates) -> None:
        """Append `rows` to the flat tail segment, which is created or reallocated as needed."""
        row_count, dimension = rows.vectors.shape
        with self.write_lock:
            head, tail = self.segments, None
            if head and not head[-1].packed and head[-1] not in self._packing_sources:
                head, tail = head[:-1], head[-1]
            if tail is None:
                capacity = max(row_count, _INITIAL_CAPACITY)
                tail = Segment(SegmentShape(SegmentFormat.FLAT, capacity, dimension))
            elif tail.row_count + row_count > tail.shape.capacity:
                tail = Segment.merge_segments(
                    [tail], SegmentFormat.FLAT, extra_capacity=row_count + tail.live_count
                )
            tail.append_rows(rows.ids, rows.subject_ids, rows.vectors)
            if tail not in self.segments:
                self._publish_layout((*head, tail))
            if self.status.subject_count < MAX_COUNTED_SUBJECTS:
                self._update_subject_count()

    def remove_templates(self, ids: Ids) -> None:
        """Overwrite the templates of `ids`, in shared memory and on the GPU."""
        with self.write_lock:
            for segment in self.segments if len(ids) else ():
                if self._remove_from_segment(segment, ids):
                    self._update_subject_count()

    def _update_subject_count(self) -> None:
        subjects: set[int] = set()
        for segment in self.segments:
            for start in range(0, segment.row_count, MAX_COUNTED_SUBJECTS):
                if len(subjects) >= MAX_COUNTED_SUBJECTS:
                    break
                batch = slice(start, start + MAX_COUNTED_SUBJECTS)
                subjects.update(segment.subjects[batch][segment.live_mask[batch]].tolist())
        self.status.subject_count = min(len(subjects), MAX_COUNTED_SUBJECTS)

    def compact_segments(self) -> None:
        """Merge and pack the segments that need it, unless another thread is compacting."""
        if self._compaction_lock.acquire(blocking=False):
            try:
                while self._run_compaction_step():
                    pass
            finally:
                self._packing_sources = ()
                self._compaction_lock.release()

    def _should_pack(self, live_count: int) -> bool:
        return live_count >= _MIN_PACKED_ROWS and self.is_large

    def _select_compaction_sources(self) -> Sequence[Segment]:
        segments = self.segments
        for segment in segments:
            if segment.live_count < (1 - _MAX_REMOVED_FRACTION) * segment.row_count:
                return [segment]
        for index, segment in enumerate(segments):
            # Merging only adjacent segments of similar size packs each row only a few times.
            for successor in segments[index + 1 : index + 2]:
                merged_count = segment.live_count + successor.live_count
                is_similar = segment.live_count <= 2 * successor.live_count
                if is_similar and merged_count <= _compute_row_limit(segment):
                    return [segment, successor]
            if not segment.packed and self._should_pack(segment.live_count):
                return [segment]
        return []

    def _run_compaction_step(self) -> bool:
        """Rewrite one group of segments. Return False if none needs it."""
        with self.write_lock:
            sources = self._select_compaction_sources()
            if not sources:
                return False
            live_count = sum(source.live_count for source in sources)
            if not self._should_pack(live_count):
                flat = [Segment.merge_segments(sources, SegmentFormat.FLAT)] if live_count else []
                self._replace_segments(sources, flat)
                return True
            self._packing_sources = sources
        merged = self._upload_segment(Segment.merge_segments(sources, self.packed_format))
        with self.write_lock:
            if not all(source in self.segments for source in sources):  # cleared during packing
                self._discard_segment(merged)
                return True
            for source in sources:
                used_rows = slice(source.row_count)
                removed_ids = source.ids[used_rows][~source.live_mask[used_rows]]
                self._remove_from_segment(merged, removed_ids)
            self._replace_segments(sources, [merged] if merged.row_count else [])
        return True

    def _replace_segments(
        self, sources: Sequence[Segment], replacements: Sequence[Segment]
    ) -> None:
        start = self.segments.index(sources[0])
        end = start + len(sources)
        self._publish_layout((*self.segments[:start], *replacements, *self.segments[end:]))


def _compute_row_limit(segment: Segment) -> int:
    return max(_MIN_SEGMENT_ROW_LIMIT, MAX_SEGMENT_ELEMENTS // segment.shape.dimension)
