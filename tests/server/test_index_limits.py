"""The index under limits on descriptors and shared memory."""

import errno
import gc
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from standoff.errors import StandoffError
from standoff_server.index import memory
from standoff_server.index.reader import IndexReader
from standoff_server.store.repositories import galleries
from tests.server.test_index import open_index_owner
from tests.support import (
    ENROLLED,
    REPOSITORY_ROOT,
    assert_raises_reason,
    load_photo,
    make_unit_vectors,
    run_server,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux pools buffers")


def search_many_galleries(data_directory, gallery_count):
    rows = make_unit_vectors(gallery_count)
    with (
        open_index_owner(data_directory) as owner,
        closing(IndexReader(owner.indexes.connect_reader())) as reader,
    ):
        with owner.store.database.begin_write() as connection:
            for index, row in enumerate(rows):
                gallery = galleries.create_gallery(connection, str(index))
                space = galleries.create_space(connection, gallery, "s", "face", True)
                owner.store.templates.add_templates(
                    connection, gallery, space.id, [(0, 0)], row[None]
                )
        for index, row in enumerate(rows):
            gallery = galleries.get_gallery(owner.store.database.lookups, str(index))
            (hits,) = reader.get_view(gallery, gallery.spaces["s"]).search(row[None], 1)
            assert hits.scores[0] > 0.999


def test_gallery_count_is_not_bounded_by_the_descriptor_limit(tmp_path):
    script = f"""
import pathlib, resource
from tests.server.test_index_limits import search_many_galleries
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
search_many_galleries(pathlib.Path({str(tmp_path)!r}), 320)
"""
    subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, check=True)


@pytest.mark.parametrize("size", [2**20, 2**25])
def test_buffer_is_reserved_outside_dev_shm_and_freed_with_its_owner(monkeypatch, size):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(memory, "_pool", memory._MemoryPool())
    buffer = memory.SharedMemoryBuffer(size)
    file = buffer._file
    assert str(Path(f"/proc/self/fd/{file.descriptor}").readlink()).startswith("/memfd:")
    assert os.fstat(file.descriptor).st_blocks * 512 >= size
    del buffer
    gc.collect()
    assert os.fstat(file.descriptor).st_blocks == 0


def test_search_is_refused_while_memory_is_exhausted(pipeline, tmp_path, monkeypatch):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    photo = load_photo(ENROLLED[0])
    with run_server(pipeline, tmp_path) as server:
        server.client.create_gallery("g")
        with monkeypatch.context() as patch:
            patch.setattr(os, "posix_fallocate", raise_no_space)
            server.client.import_templates("g", list("abc"), make_unit_vectors(3))
            with assert_raises_reason(StandoffError, "OUT_OF_MEMORY", "bytes of shared memory"):
                server.client.identify("g", photo)
        assert len(server.client.identify("g", photo).candidates) == 3
