"""Index search, shared memory and snapshots. `test_history` tests the index in a server."""

import multiprocessing
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import pytest

from standoff_models.arrays import l2_normalize
from standoff_server.errors import ResourceNotFoundError, ServiceError
from standoff_server.index import codes, memory, snapshots, space_index
from standoff_server.index.manager import IndexManager
from standoff_server.index.reader import IndexReader
from standoff_server.index.space_index import SpaceIndex
from standoff_server.index.views import IndexView
from standoff_server.inference.accelerators import Accelerator
from standoff_server.inference.device_index import DeviceIndex
from standoff_server.settings import Settings
from standoff_server.store.data_directory import INDEX_SNAPSHOT_DIRECTORY
from standoff_server.store.db import schema
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.templates import StoredTemplates
from standoff_server.store.store import Store
from tests.support import make_unit_vectors, read_all_files


class InProcessGpu:
    """The inference process's index on the CPU provider, as the owner's `GpuSegments`."""

    def __init__(self):
        self._index = DeviceIndex(Accelerator())
        self.search_segments = self._index.search_segments

    def load_segment(self, segment):
        return self._index.load_segment(segment.shape.key, segment.vectors)

    def erase_rows(self, segment, rows):
        self._index.erase_rows(segment.shape.key, rows)

    def free_segment(self, segment):
        self._index.free_segment(segment.shape.key)


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(space_index, "MIN_PACKED_ELEMENTS", 1000 * 128)
    monkeypatch.setattr(space_index, "MAX_SEGMENT_ELEMENTS", 3000 * 128)
    monkeypatch.setattr(space_index, "_MIN_PACKED_ROWS", 500)
    monkeypatch.setattr(space_index, "_MIN_SEGMENT_ROW_LIMIT", 3000)


def make_view(index, device=None):
    return IndexView(index.layout, lambda: index.layout, device.search_segments if device else None)


def build_index(rows, subjects=None):
    index, ids = SpaceIndex(), np.arange(len(rows))
    index.append_rows(StoredTemplates(ids, ids if subjects is None else subjects, rows))
    index.compact_segments()
    return index


@pytest.mark.parametrize("segment_format", ["codes", "gpu"])
def test_search_equals_exact_search_after_append_remove_and_compact(segment_format):
    device = InProcessGpu() if segment_format == "gpu" else None
    index = SpaceIndex(device)
    view, rng = make_view(index, device), np.random.default_rng(0)
    rows, alive = make_unit_vectors(9000), np.zeros(9000, bool)
    subjects, recalls = rng.integers(0, 3000, 9000), []
    for start in range(0, 9000, 750):
        ids = np.arange(start, start + 750)
        index.append_rows(StoredTemplates(ids, subjects[ids], rows[ids]))
        alive[ids] = True
        removed_ids = rng.choice(np.flatnonzero(alive), 200, replace=False)
        index.remove_templates(removed_ids)
        alive[removed_ids] = False
        if start % 1500 == 0:
            index.compact_segments()
        live_ids = np.flatnonzero(alive)
        assert view.template_count == len(live_ids)
        assert view.subject_count == min(len(set(subjects[live_ids])), 1000)
        queries = np.vstack(
            [
                l2_normalize(rows[live_ids[:5]] + 1.5 * make_unit_vectors(5, start + 1)),
                rows[removed_ids[:35]],
            ]
        )
        for query, hits in zip(queries, view.search(queries, 16), strict=True):
            exact = live_ids[np.argsort(-(rows[live_ids] @ query))]
            assert hits.scores[0] == pytest.approx(rows[exact[0]] @ query, abs=1e-3)
            assert hits.vectors == pytest.approx(rows[hits.ids], abs=1e-3)
            assert alive[hits.ids].all() and len(set(hits.subjects)) == 16
            expected_subjects = list(dict.fromkeys(subjects[exact[:100]]))[:16]
            recalls.append(np.isin(expected_subjects, hits.subjects).mean())
        owners, templates = view.get_subject_templates(hits)
        expected_ids = live_ids[np.isin(subjects[live_ids], hits.subjects)]
        assert sorted(owners) == sorted(subjects[expected_ids])
        for owner, vector in zip(owners, templates, strict=True):
            assert (rows[expected_ids[subjects[expected_ids] == owner]] @ vector).max() > 0.999
    assert np.mean(recalls) > 0.99
    assert sum(segment.packed for segment in index.segments) > 1


@pytest.mark.parametrize("template_count", [400, 3000])
def test_search_returns_distinct_subjects_when_one_has_many_templates(template_count):
    rows = np.vstack(
        [
            l2_normalize(make_unit_vectors(1) + 0.1 * make_unit_vectors(template_count, 1)),
            make_unit_vectors(10, 2),
        ]
    )
    index = build_index(rows, np.maximum(np.arange(len(rows)) - template_count + 1, 0))
    assert len(set(make_view(index).search(rows[:1], 5)[0].subjects)) == 5
    index.remove_templates(np.array([0, len(rows) - 1]))
    assert make_view(index).subject_count == 10


@pytest.mark.parametrize("dimension", [3, 6, 127, 2048, 4096])
def test_quantized_shortlist_contains_mate_at_any_dimension(dimension):
    """16-bit accumulators overflow on high-dimensional templates unless the tables are scaled."""
    rows = make_unit_vectors(333, dimension=dimension)
    buffer = memory.SharedMemoryBuffer(memory.PAGE_SIZE + codes.compute_byte_size(*rows.shape))
    packed = codes.QuantizedCodes(
        buffer.bytes[memory.PAGE_SIZE - codes.HEADER_BYTES :], *rows.shape
    )
    packed.encode_vectors(rows.astype(np.float16))
    # Queries whose components have equal magnitude maximize the accumulated sums.
    queries = (
        np.vstack([rows[-50:], l2_normalize(np.sign(rows[-50:]))]) if dimension > 6 else rows[-50:]
    )
    for position, shortlist in enumerate(
        packed.search_shortlist(queries, 20 if dimension <= 6 else 1)
    ):
        assert 283 + position % 50 in shortlist


def test_faiss_scans_shared_codes_without_copying():
    (segment,), query = (
        build_index(make_unit_vectors(1200)).segments,
        make_unit_vectors(1200)[70:71],
    )
    assert segment._codes.search_shortlist(query, 1) == 70
    segment._codes._blocks[:] = np.roll(segment._codes._blocks, 1, axis=0)
    assert segment._codes.search_shortlist(query, 1) == 70 + 32


def test_removal_during_segment_packing_persists(monkeypatch):
    index, rows = SpaceIndex(), make_unit_vectors(1201)
    fill = codes.QuantizedCodes.encode_vectors

    def modify_during_fill(*arguments):
        index.remove_templates(np.array([7]))
        index.append_rows(StoredTemplates(np.array([1200]), np.array([1200]), rows[1200:]))
        fill(*arguments)

    monkeypatch.setattr(codes.QuantizedCodes, "encode_vectors", modify_during_fill)
    index.append_rows(StoredTemplates(np.arange(1200), np.arange(1200), rows[:1200]))
    index.compact_segments()
    removed, added = make_view(index).search(rows[[7, 1200]], 1)
    assert removed.ids[0] != 7 and added.ids[0] == 1200
    assert not index.segments[0].vectors[7].any()


def test_search_is_retried_when_segments_are_replaced(monkeypatch):
    rows = make_unit_vectors(2400)
    index = build_index(rows[:1200])
    view, shortlist = make_view(index), codes.QuantizedCodes.search_shortlist

    def merge_during_search(*arguments):
        monkeypatch.setattr(codes.QuantizedCodes, "search_shortlist", shortlist)
        index.append_rows(
            StoredTemplates(np.arange(1200, 2400), np.arange(1200, 2400), rows[1200:])
        )
        index.compact_segments()
        return shortlist(*arguments)

    monkeypatch.setattr(codes.QuantizedCodes, "search_shortlist", merge_during_search)
    assert view.search(rows[5:6], 1)[0].ids.tolist() == [5]


class IndexOwner:
    """A store with one gallery, and the index manager that is synchronized with it."""

    def __init__(self, store, indexes):
        self.store, self.indexes = store, indexes

    def get_gallery_and_space(self):
        gallery = galleries.get_gallery(self.store.database.lookups, "g")
        return gallery, gallery.spaces["s"]

    def sync_index(self):
        self.indexes.sync_gallery(self.get_gallery_and_space()[0], {"s"})

    def add_templates(self, rows):
        gallery, space = self.get_gallery_and_space()
        with self.store.database.begin_write() as connection:
            template_owners = [(0, 0)] * len(rows)
            self.store.templates.add_templates(connection, gallery, space.id, template_owners, rows)

    def remove_template(self, template_id):
        gallery, space = self.get_gallery_and_space()
        with self.store.database.begin_write() as connection:
            (removal_id,) = galleries.allocate_ids(connection, gallery, 1)
            connection.execute(schema.removals.insert().values((removal_id, space.id, template_id)))
            connection.execute(schema.templates.delete().filter_by(id=template_id))

    def get_view(self):
        get_layout = partial(self.indexes.get_layout, *self.get_gallery_and_space())
        return IndexView(get_layout(), get_layout)

    def search_top1(self, row):
        return self.get_view().search(row[None], 1)[0]


@contextmanager
def open_index_owner(data_directory, **settings):
    with (
        closing(Store(Settings(data=data_directory, **settings), serving=True)) as store,
        closing(IndexManager(store, data_directory)) as indexes,
    ):
        with store.database.begin_write() as connection:
            if not galleries.list_galleries(connection):
                galleries.create_space(
                    connection, galleries.create_gallery(connection, "g"), "s", "face", True
                )
        yield IndexOwner(store, indexes)
        indexes.save_snapshots()


def serve_searches(connection, requests):
    reader = IndexReader(connection)
    while request := requests.recv():
        *gallery_and_space, row = request
        requests.send(reader.get_view(*gallery_and_space).search(row[None], 1)[0])


def test_reader_process_sees_every_change(tmp_path):
    rows, context = make_unit_vectors(4000), multiprocessing.get_context("spawn")
    with open_index_owner(tmp_path) as owner, owner.indexes.connect_reader() as connection:
        requests, child_end = context.Pipe()
        child = context.Process(target=serve_searches, args=(connection, child_end), daemon=True)
        child.start()
        child_end.close()

        def search_in_child(row):
            requests.send((*owner.get_gallery_and_space(), row))
            return requests.recv()

        for start, end in [(0, 1), (1, 2), (2, 300), (300, 2000), (2000, 2001), (2001, 4000)]:
            owner.add_templates(rows[start:end])
            assert search_in_child(rows[end - 1]).scores[0] > 0.999
            owner.sync_index()
            hits = search_in_child(rows[start])
            assert hits.scores[0] > 0.999
            owner.remove_template(int(hits.ids[0]))
            assert (search_in_child(rows[start]).scores < 0.9).all()
        requests.send(None)
        child.join()


@pytest.mark.parametrize("platform", ["native", "without MADV_REMOVE"])
@pytest.mark.parametrize("row_count", [50, 1500])
def test_erasure_clears_memory_mapped_by_idle_reader(tmp_path, monkeypatch, platform, row_count):
    if platform == "without MADV_REMOVE":  # Simulate macOS.
        monkeypatch.delattr(memory.mmap, "MADV_REMOVE", raising=False)
    rows, mapped_segments = make_unit_vectors(2 * row_count), []

    def is_mapped(row):
        mapped_bytes = b"".join(segment.buffer.bytes.tobytes() for segment in mapped_segments)
        return row.tobytes() in mapped_bytes or row.astype(np.float16).tobytes() in mapped_bytes

    with (
        open_index_owner(tmp_path) as owner,
        closing(IndexReader(owner.indexes.connect_reader())) as reader,
    ):
        # The second batch replaces the first batch's segment.
        for half in (rows[:row_count], rows[row_count:]):
            owner.add_templates(half)
            owner.sync_index()
            mapped_segments += reader.get_view(*owner.get_gallery_and_space())._layout.segments
        assert is_mapped(rows[3]) and not mapped_segments[-1].vectors.flags.writeable
        original_bytes = mapped_segments[-1].buffer.bytes.copy()
        owner.remove_template(int(owner.search_top1(rows[3]).ids[0]))
        owner.sync_index()
        assert not is_mapped(rows[3]) and is_mapped(rows[4])
        if mapped_segments[-1].packed:
            first_codes = slice(memory.PAGE_SIZE, memory.PAGE_SIZE + 32 * 32)
            assert (
                original_bytes[first_codes] != mapped_segments[-1].buffer.bytes[first_codes]
            ).sum() > 40
        owner.indexes.drop_indexes(owner.indexes.list_space_ids())
        assert not any(
            segment.buffer.bytes[memory.PAGE_SIZE :].any() for segment in mapped_segments
        )


def test_reader_contacts_owner_only_when_stale_and_propagates_errors(tmp_path):
    with (
        open_index_owner(tmp_path) as owner,
        closing(IndexReader(owner.indexes.connect_reader())) as reader,
    ):
        owner.add_templates(make_unit_vectors(1))
        assert reader.get_view(*owner.get_gallery_and_space()).template_count == 1
        owner.add_templates(make_unit_vectors(1, 1))
        owner.sync_index()

        def raise_not_found(*_):
            raise ResourceNotFoundError("asked")

        owner.indexes.get_layout = raise_not_found
        assert reader.get_view(*owner.get_gallery_and_space()).template_count == 2
        owner.add_templates(make_unit_vectors(1, 2))
        with pytest.raises(ResourceNotFoundError, match="asked"):
            reader.get_view(*owner.get_gallery_and_space())


def test_search_is_correct_during_concurrent_rebuild(tmp_path):
    rows = make_unit_vectors(6000)
    with (
        open_index_owner(tmp_path) as owner,
        closing(IndexReader(owner.indexes.connect_reader())) as reader,
        ThreadPoolExecutor(1) as pool,
    ):
        owner.add_templates(rows[:200])
        owner.sync_index()

        def append_rows():
            for start in range(200, len(rows), 200):
                owner.add_templates(rows[start : start + 200])
                owner.sync_index()

        future = pool.submit(append_rows)
        while not future.done():
            results = reader.get_view(*owner.get_gallery_and_space()).search(rows[:200:10], 1)
            assert all(hits.scores[0] > 0.999 for hits in results)
        future.result()
        assert reader.get_view(*owner.get_gallery_and_space()).template_count == len(rows)


def test_retry_of_partial_sync_adds_no_duplicates(tmp_path, monkeypatch):
    with open_index_owner(tmp_path) as owner:
        owner.add_templates(make_unit_vectors(600))
        read_page, pages = owner.store.templates.list_templates, iter([True, False, True, True])
        monkeypatch.setattr(
            owner.store.templates,
            "list_templates",
            lambda *arguments: read_page(*arguments) if next(pages) else 1 / 0,
        )
        with pytest.raises(ZeroDivisionError):
            owner.sync_index()
        assert owner.get_view().template_count == 600


def test_allocation_failure_fails_only_affected_calls(tmp_path, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise OSError("Cannot allocate memory")

    with (
        open_index_owner(tmp_path) as owner,
        closing(IndexReader(owner.indexes.connect_reader())) as reader,
    ):
        for row_count in (10, 500):
            owner.add_templates(make_unit_vectors(row_count))
            if row_count == 10:  # Allocation fails first in the reader, then in the owner.
                owner.sync_index()
            with monkeypatch.context() as patch:
                patch.setattr(memory.mmap, "mmap", raise_out_of_memory)
                with pytest.raises(ServiceError, match="Cannot allocate memory"):
                    reader.get_view(*owner.get_gallery_and_space())
            hits = reader.get_view(*owner.get_gallery_and_space()).search(
                make_unit_vectors(row_count)[-1:], 1
            )[0]
            assert hits.scores[0] > 0.999


def write_snapshot(data_directory, rows, **settings):
    """Snapshot a packed segment with one removed row and a flat segment; return the path."""
    with open_index_owner(data_directory, **settings) as owner:
        for part in (rows[:-10], rows[-10:]):
            owner.add_templates(part)
            owner.sync_index()
        owner.remove_template(int(owner.search_top1(rows[0]).ids[0]))
        owner.sync_index()
    (snapshot_path,) = (data_directory / INDEX_SNAPSHOT_DIRECTORY).iterdir()
    return snapshot_path


def test_snapshot_is_encrypted_and_avoids_database_reload(tmp_path, monkeypatch):
    rows, data_directory, key_path = make_unit_vectors(1500), tmp_path / "data", tmp_path / "key"
    key_path.write_text("k" * 32)
    write_snapshot(data_directory, rows, encryption_key=key_path)
    assert rows[5].astype(np.float16).tobytes() not in read_all_files(data_directory)
    monkeypatch.setattr(SpaceIndex, "append_rows", None)
    with open_index_owner(data_directory, encryption_key=key_path) as owner:
        assert not (data_directory / INDEX_SNAPSHOT_DIRECTORY).exists()
        assert [owner.search_top1(rows[position]).scores[0] > 0.999 for position in (0, 5, -1)] == [
            False,
            True,
            True,
        ]


def test_truncated_or_modified_snapshot_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_RECORD_BYTES", 2**16)
    snapshot_path = write_snapshot(tmp_path, make_unit_vectors(1500))
    original, records = snapshot_path.read_bytes(), []
    while (offset := sum(map(len, records))) < len(original):
        records.append(
            original[offset : offset + 4 + int.from_bytes(original[offset : offset + 4])]
        )
    corrupted = [b"", original[:-1], b"".join([records[0], records[2], records[1], *records[3:]])]
    corrupted += [
        b"".join(records[:offset] + records[offset + 1 :]) for offset in range(len(records))
    ]
    for offset in range(10, len(original), len(original) // 20):
        corrupted.append(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
    with closing(Store(Settings(data=tmp_path), serving=True)) as store:

        def load_snapshot(contents, filename=snapshot_path.name):
            snapshot_path.parent.mkdir(exist_ok=True)
            snapshot_path.with_name(filename).write_bytes(contents)
            return snapshots.consume_snapshots(tmp_path, store.vault, SpaceIndex)

        assert load_snapshot(original)
        assert not any(map(load_snapshot, corrupted))
        assert not load_snapshot(original, "999.index")


def test_index_is_rebuilt_after_corrupt_snapshot(tmp_path):
    rows = make_unit_vectors(1500)
    snapshot_path = write_snapshot(tmp_path, rows)
    os.truncate(snapshot_path, snapshot_path.stat().st_size // 2)
    with open_index_owner(tmp_path) as owner:
        assert owner.get_view().template_count == 1499
        assert owner.search_top1(rows[-1]).scores[0] > 0.999


@pytest.mark.parametrize(
    "later_row_count", [0, 10, 20, 30], ids=lambda count: f"{count} rows in place of 20"
)
def test_snapshot_from_divergent_history_is_ignored(tmp_path, later_row_count):
    data_directory, fork_directory = tmp_path / "data", tmp_path / "other"
    lost_rows, later_rows = make_unit_vectors(20, 1), make_unit_vectors(later_row_count, 2)
    with open_index_owner(data_directory) as owner:
        owner.add_templates(make_unit_vectors(1500))
    shutil.copytree(data_directory, fork_directory)
    with open_index_owner(fork_directory) as owner:
        if later_row_count:
            owner.add_templates(later_rows)
    with open_index_owner(data_directory) as owner:
        owner.add_templates(lost_rows)
        owner.sync_index()
    assert any((data_directory / INDEX_SNAPSHOT_DIRECTORY).iterdir())
    shutil.copy(fork_directory / "standoff.db", data_directory)
    with open_index_owner(data_directory) as owner:
        assert all(owner.search_top1(row).scores[0] < 0.9 for row in lost_rows)
        assert all(owner.search_top1(row).scores[0] > 0.999 for row in later_rows)
