"""Index snapshots, which exist only between a clean shutdown and the next start.

The next start deletes them, so erasure never has to modify one. After a crash there is no snapshot,
and the index is rebuilt from the database. The same applies to a corrupt or incomplete snapshot.

A snapshot is one file of records: a JSON header, then the segments' memory. Each record ends with
the running SHA-256 of the data, and is encrypted in the same way as a vault row.
"""

import hashlib
import json
import logging
import os
import platform
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from standoff_server.index.codes import load_faiss
from standoff_server.index.memory import PAGE_SIZE
from standoff_server.index.segments import Segment, SegmentFormat, SegmentShape
from standoff_server.index.space_index import RevisionToken, SpaceIndex
from standoff_server.store.data_directory import INDEX_SNAPSHOT_DIRECTORY
from standoff_server.store.db.vault import Vault

log = logging.getLogger(__name__)
_RECORD_BYTES = 2**22
_DIGEST_BYTES = 32


def _describe_format() -> str:
    return f"2, FAISS {load_faiss().__version__}, {platform.machine()}, pages of {PAGE_SIZE}"


class _RecordStream:
    """Reads or writes the length-prefixed, hash-chained records of one snapshot."""

    def __init__(self, file: BinaryIO, vault: Vault, space_id: int) -> None:
        self._file, self._vault, self._space_id = file, vault, space_id
        self._hash = hashlib.sha256(space_id.to_bytes(8))

    def write_record(self, data: bytes) -> None:
        self._hash.update(data)
        ciphertext = self._vault.encrypt_value(self._space_id, data + self._hash.digest())
        self._file.writelines([len(ciphertext).to_bytes(4), ciphertext])

    def read_record(self) -> bytes:
        length = min(int.from_bytes(self._file.read(4)), 2 * _RECORD_BYTES)
        plaintext = self._vault.decrypt_value(self._space_id, self._file.read(length))
        data, digest = plaintext[:-_DIGEST_BYTES], plaintext[-_DIGEST_BYTES:]
        self._hash.update(data)
        if digest != self._hash.digest():
            raise ValueError(f"checksum mismatch in the record ending at byte {self._file.tell()}")
        return data


def _iterate_chunks(segments: Sequence[Segment]) -> Iterator[NDArray[np.uint8]]:
    for segment in segments:
        for region in segment.list_used_regions():
            for start in range(0, len(region), _RECORD_BYTES):
                yield region[start : start + _RECORD_BYTES]


def _write_index(stream: _RecordStream, index: SpaceIndex) -> None:
    segment_headers = [
        (
            segment.shape.format,
            segment.shape.capacity,
            segment.shape.dimension,
            segment.row_count,
            segment.live_count,
        )
        for segment in index.segments
    ]
    header = {
        "format": _describe_format(),
        "mark": index.newest_revision,
        "segments": segment_headers,
    }
    stream.write_record(json.dumps(header).encode())
    for chunk in _iterate_chunks(index.segments):
        stream.write_record(chunk.tobytes())


def _read_index(stream: _RecordStream, index: SpaceIndex) -> None:
    header = json.loads(stream.read_record())
    if header["format"] != (expected := _describe_format()):
        raise ValueError(f"snapshot format must be {expected!r}, got {header['format']!r}")
    segments = []
    for segment_format, capacity, dimension, row_count, live_count in header["segments"]:
        if segment_format not in (SegmentFormat.FLAT, index.packed_format):
            raise ValueError(
                f"segment format must be flat or {index.packed_format} on this device, "
                f"got {segment_format}"
            )
        segments.append(Segment(SegmentShape(SegmentFormat(segment_format), capacity, dimension)))
        segments[-1].set_counts(row_count, live_count)
    for chunk in _iterate_chunks(segments):
        chunk[:] = np.frombuffer(stream.read_record(), np.uint8)
    index.restore_segments(segments, RevisionToken(*header["mark"]))


def _open_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def save_snapshots(data_directory: Path, indexes: Mapping[int, SpaceIndex], vault: Vault) -> None:
    """Write a snapshot of each large index that is at exactly one revision."""
    directory = data_directory / INDEX_SNAPSHOT_DIRECTORY
    for space_id, index in indexes.items():
        with index.write_lock:
            token = index.newest_revision
            if index.is_large and token and token.revision == index.revision:
                directory.mkdir(0o700, exist_ok=True)
                with open(directory / f"{space_id}.index", "wb", opener=_open_owner_only) as file:
                    _write_index(_RecordStream(file, vault, space_id), index)


def consume_snapshots(
    data_directory: Path, vault: Vault, create_index: Callable[[], SpaceIndex]
) -> dict[int, SpaceIndex]:
    """Load the valid snapshots by space id, and delete all snapshot files.

    Each index must still be verified against the database's history before it is searched.
    """
    directory, indexes = data_directory / INDEX_SNAPSHOT_DIRECTORY, {}
    for path in directory.glob("*.index"):
        index = create_index()
        try:
            with path.open("rb") as file:
                _read_index(_RecordStream(file, vault, int(path.stem)), index)
        except Exception as error:  # File, cipher and JSON errors share no base class.
            log.warning("snapshot %s is unusable, so its index is rebuilt: %r", path.name, error)
        else:
            indexes[int(path.stem)] = index
    shutil.rmtree(directory, ignore_errors=True)
    return indexes
