"""Segments: contiguous ranges of templates, each in one shared memory buffer.

A flat segment holds float32 rows, is appendable, and is searched exactly. A packed segment holds
float16 rows and has a fixed size: quantized codes or a GPU give a shortlist, which is then scored
exactly.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from standoff_models.arrays import Floats
from standoff_models.matching.galleries import Hits, Ids
from standoff_server.index import codes
from standoff_server.index.memory import PAGE_SIZE, SharedMemoryBuffer

MAX_SHORTLIST_LENGTH = 2048  # FAISS's limit on a GPU
_COPY_BATCH_ELEMENTS = 2**21  # bounds the working memory
_ALIGNMENT = 64
_ROW_COUNT_INDEX, _LIVE_COUNT_INDEX = 0, 1
_segment_keys = itertools.count()

# Takes segment keys, queries and a count. Returns the best rows, by descending score, in an array
# of shape (queries, segments, count) that is padded with -1.
GpuSearch = Callable[[tuple[int, ...], Floats, int], Ids]


class SegmentFormat(StrEnum):
    FLAT = "flat"
    CODES = "codes"
    GPU = "gpu"


@dataclass(frozen=True)
class SegmentShape:
    """The metadata that another process needs to interpret a segment's buffer."""

    format: SegmentFormat
    capacity: int
    dimension: int
    key: int = field(default_factory=lambda: next(_segment_keys))

    def describe_columns(self) -> dict[str, tuple[DTypeLike, tuple[int, ...]]]:
        """Return the dtype and array shape of each column, in storage order."""
        is_flat, has_codes = self.format is SegmentFormat.FLAT, self.format is SegmentFormat.CODES
        code_bytes = codes.compute_byte_size(self.capacity, self.dimension) if has_codes else 0
        return {
            "codes": (np.uint8, (code_bytes,)),
            "vectors": (np.float32 if is_flat else np.float16, (self.capacity, self.dimension)),
            "ids": (np.int64, (self.capacity,)),
            "subjects": (np.int64, (self.capacity,)),
            "subject_order": (np.int64, (0 if is_flat else self.capacity,)),
            "live_mask": (np.bool_, (self.capacity,)),
        }


def _map_columns(
    shape: SegmentShape, connection: Connection | None
) -> tuple[SharedMemoryBuffer, dict[str, NDArray[Any]]]:
    """Allocate or receive a segment's buffer, and return it with an array for each column.

    The first page holds only the counts and the codes' header, so a wiped buffer can be opened.
    """
    columns, offsets, size = shape.describe_columns(), {}, PAGE_SIZE
    for name, (dtype, lengths) in columns.items():
        offsets[name] = size
        size += math.ceil(np.dtype(dtype).itemsize * math.prod(lengths) / _ALIGNMENT) * _ALIGNMENT
    buffer = SharedMemoryBuffer(size, connection)
    return buffer, {
        name: np.ndarray(lengths, dtype, buffer.bytes.data, offsets[name])
        for name, (dtype, lengths) in columns.items()
    }


class Segment:
    """Templates in ascending id order. Only the creating process writes, one thread at a time."""

    def __init__(self, shape: SegmentShape, connection: Connection | None = None) -> None:
        """Create an empty segment, or map the one that is sent over `connection`."""
        self.shape = shape
        self.packed = shape.format is not SegmentFormat.FLAT
        self.buffer, columns = _map_columns(shape, connection)
        self._counts = self.buffer.bytes[:16].view(np.int64)
        self.vectors: Floats = columns["vectors"]
        self.ids: Ids = columns["ids"]
        self.subjects: Ids = columns["subjects"]
        self.live_mask: NDArray[np.bool_] = columns["live_mask"]
        self._subject_order: Ids = columns["subject_order"]
        self._codes = None
        if shape.format is SegmentFormat.CODES:
            start, end = PAGE_SIZE - codes.HEADER_BYTES, PAGE_SIZE + len(columns["codes"])
            memory = self.buffer.bytes[start:end]
            self._codes = codes.QuantizedCodes(memory, shape.capacity, shape.dimension)

    @property
    def row_count(self) -> int:
        """The number of rows, including removed ones."""
        return int(self._counts[_ROW_COUNT_INDEX])

    @property
    def live_count(self) -> int:
        """The number of rows that have not been removed."""
        return int(self._counts[_LIVE_COUNT_INDEX])

    def list_used_regions(self) -> list[NDArray[np.uint8]]:
        """Return byte views of the memory that is in use."""
        if self.packed:
            return [self.buffer.bytes]
        columns: list[NDArray[Any]] = [self.vectors, self.ids, self.subjects, self.live_mask]
        return [column[: self.row_count].reshape(-1).view(np.uint8) for column in columns]

    def set_counts(self, row_count: int, live_count: int) -> None:
        self._counts[:] = row_count, live_count

    @classmethod
    def merge_segments(
        cls, sources: Sequence[Segment], segment_format: SegmentFormat, extra_capacity: int = 0
    ) -> Segment:
        """Copy the live rows of `sources` into a new segment, whose capacity must not be zero."""
        live_rows = [np.flatnonzero(source.live_mask[: source.row_count]) for source in sources]
        dimension = sources[0].shape.dimension
        capacity = sum(map(len, live_rows)) + extra_capacity
        merged = cls(SegmentShape(segment_format, capacity, dimension))
        batch_rows = max(1, _COPY_BATCH_ELEMENTS // dimension)
        for source, rows in zip(sources, live_rows, strict=True):
            for start in range(0, len(rows), batch_rows):
                batch = rows[start : start + batch_rows]
                merged.append_rows(source.ids[batch], source.subjects[batch], source.vectors[batch])
        if merged.packed:
            merged._subject_order[:] = np.argsort(merged.subjects, kind="stable")
        if merged._codes and merged.row_count:
            merged._codes.encode_vectors(merged.vectors)
        return merged

    def append_rows(self, ids: Ids, subjects: Ids, vectors: Floats) -> None:
        rows = slice(self.row_count, self.row_count + len(ids))
        self.ids[rows], self.subjects[rows], self.vectors[rows] = ids, subjects, vectors
        self.live_mask[rows] = True
        self._counts += len(ids)  # Updated last, because it publishes the rows to readers.

    def remove_templates(self, ids: Ids) -> Ids:
        """Overwrite the templates of `ids` that are in this segment, and return their rows."""
        rows = np.searchsorted(self.ids[: self.row_count], ids)
        in_range = rows < self.row_count
        rows = rows[in_range][self.ids[rows[in_range]] == ids[in_range]]
        rows = np.unique(rows[self.live_mask[rows]])
        if not len(rows):
            return rows
        self.live_mask[rows] = False  # Cleared first, so no reader returns a partly erased row.
        self._counts[_LIVE_COUNT_INDEX] -= len(rows)
        self.vectors[rows] = 0
        if self._codes:
            self._codes.erase_rows(rows)
        return rows

    def _read_vectors(self, rows: Ids) -> Floats:
        vectors = self.vectors.take(rows, axis=0)
        return codes.to_float32(vectors) if self.packed else vectors

    def _score_rows(self, rows: Ids, query: Floats) -> Hits:
        vectors = self._read_vectors(rows)
        hits = Hits(self.ids[rows], self.subjects[rows], vectors, vectors @ query)
        live_mask = self.live_mask[rows]
        return hits if live_mask.all() else hits.select_rows(np.flatnonzero(live_mask))

    def _search_shortlists(
        self, queries: Floats, length: int, gpu_search: GpuSearch | None
    ) -> Sequence[Ids]:
        row_count = self.row_count
        if length >= row_count or (self.packed and length > MAX_SHORTLIST_LENGTH):
            return [np.arange(row_count)] * len(queries)
        if not self.packed:
            scores = queries @ self.vectors[:row_count].T
            return list(scores.argpartition(row_count - length, axis=1)[:, row_count - length :])
        if self._codes:
            shortlists = self._codes.search_shortlist(queries, length)
        else:
            assert gpu_search is not None
            shortlists = gpu_search((self.shape.key,), queries, length)[:, 0]
        return [rows[rows >= 0] for rows in shortlists]

    def search_subjects(
        self, queries: Floats, count: int, shortlist_length: int, gpu_search: GpuSearch | None
    ) -> list[Hits]:
        """Return each query's best `count` subjects from a shortlist of `shortlist_length` rows.

        The shortlist is extended if removed rows, or subjects with many templates, leave too few.
        """
        results = []
        shortlists = self._search_shortlists(queries, shortlist_length, gpu_search)
        for query, rows in zip(queries, shortlists, strict=True):
            hits = self._score_rows(rows, query).select_best_per_subject(count)
            if len(hits) < count and max(shortlist_length, len(rows)) < self.row_count:
                (hits,) = self.search_subjects(query[None], count, 4 * shortlist_length, gpu_search)
            results.append(hits)
        return results

    def get_subject_templates(self, subjects: Ids) -> tuple[Ids, Floats]:
        """Return the subject and the vector of every live template of `subjects`."""
        if self.packed:
            order = self._subject_order
            starts = np.searchsorted(self.subjects, subjects, "left", order)
            ends = np.searchsorted(self.subjects, subjects, "right", order)
            subject_rows = [order[start:end] for start, end in zip(starts, ends, strict=True)]
            rows = np.concatenate([order[:0], *subject_rows])
        else:  # A flat segment is small enough to scan.
            rows = np.flatnonzero(np.isin(self.subjects[: self.row_count], subjects))
        template_subjects, vectors = self.subjects[rows], self._read_vectors(rows)
        live_mask = self.live_mask[rows]
        return template_subjects[live_mask], vectors[live_mask]
