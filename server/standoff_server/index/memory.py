"""Shared memory buffers, which other processes map through a descriptor sent to them.

The memory is anonymous: the operating system frees it when the last process that holds it exits or
is killed. On Linux it uses no space in /dev/shm, which is small in containers, and it is reserved
at allocation, so that a shortage is an error and not a SIGBUS at a later write.
"""

import ctypes
import mmap
import os
import resource
import secrets
import sys
import threading
import weakref
from contextlib import suppress
from multiprocessing import reduction
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray

from standoff_server.errors import OutOfMemoryError

PAGE_SIZE = mmap.PAGESIZE
_OPEN_FILE_LIMIT = 65536 if sys.platform == "linux" else 10240  # 10240 is the maximum on macOS
# Buffers up to the first size share files of the second size, and so share a descriptor. That
# requires freeing a range of a file, which only Linux can do.
_MAX_POOLED_BYTES, _POOL_FILE_BYTES = 2**24 if sys.platform == "linux" else 0, 2**29
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)  # Some Python builds have no `os.memfd_create`.


def raise_open_file_limit() -> None:
    """Raise the soft RLIMIT_NOFILE to `_OPEN_FILE_LIMIT`, or to the hard limit if lower."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = _OPEN_FILE_LIMIT
    if hard_limit != resource.RLIM_INFINITY:
        new_limit = min(hard_limit, new_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < new_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


class _MemoryFile:
    """An anonymous file that only grows. No range is reused, since a reader may still map it."""

    def __init__(self) -> None:
        if sys.platform == "linux":
            self.descriptor: int = _libc.memfd_create(b"standoff", _MFD_CLOEXEC)
        else:
            name = f"/{secrets.token_hex(12)}".encode()
            _libc.shm_open.argtypes = [ctypes.c_char_p, ctypes.c_int]  # The mode is variadic.
            self.descriptor = _libc.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
            if self.descriptor >= 0:
                _libc.shm_unlink(name)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self.descriptor)
        self.size = 0

    def reserve_range(self, size: int) -> int:
        """Extend the file by `size` bytes, rounded up to whole pages, and return their offset."""
        offset, size = self.size, size + -size % PAGE_SIZE
        if sys.platform == "linux":
            os.posix_fallocate(self.descriptor, offset, size)
        else:
            os.ftruncate(self.descriptor, offset + size)
        self.size += size
        return offset


class _MemoryPool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: _MemoryFile | None = None

    def reserve_range(self, size: int) -> tuple[_MemoryFile, int]:
        """Return a file, and the offset of `size` unused bytes in it."""
        if size > _MAX_POOLED_BYTES:
            return (file := _MemoryFile()), file.reserve_range(size)
        with self._lock:
            if self._file and self._file.size < _POOL_FILE_BYTES:
                with suppress(OSError):  # RLIMIT_FSIZE applies to each file.
                    return self._file, self._file.reserve_range(size)
            self._file = _MemoryFile()
            return self._file, self._file.reserve_range(size)


_pool = _MemoryPool()


def _free_pages(pages: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):  # Other systems, and sandboxes without MADV_REMOVE.
        pages.madvise(mmap.MADV_REMOVE)


class SharedMemoryBuffer:
    """A range of shared memory. It is freed, and reads as zeros, once its owner drops it."""

    def __init__(self, size: int, connection: Connection | None = None) -> None:
        """Allocate `size` zeroed bytes, or map read-only the buffer sent over `connection`."""
        try:
            if connection:
                offset, descriptor = connection.recv(), reduction.recv_handle(connection)
                self._pages = map_received_range(descriptor, offset, size, mmap.ACCESS_READ)
            else:
                self._file, self._offset = _pool.reserve_range(size)
                self._pages = mmap.mmap(
                    self._file.descriptor, size, offset=self._offset, trackfd=False
                )
                weakref.finalize(self, _free_pages, self._pages).atexit = False
        except (OSError, RuntimeError) as error:  # RuntimeError: no descriptor was received.
            raise OutOfMemoryError(
                f"cannot reserve {size:,} bytes of shared memory: {error}"
            ) from None
        self.bytes: NDArray[np.uint8] = np.frombuffer(self._pages, np.uint8)

    @property
    def location(self) -> tuple[int, int]:
        """The descriptor and the offset of a buffer that this process allocated."""
        return self._file.descriptor, self._offset

    def send_handle(self, connection: Connection) -> None:
        """Send the buffer's location. It may block until the receiver has read it."""
        connection.send(self._offset)
        reduction.send_handle(connection, self._file.descriptor, None)

    def wipe_contents(self) -> None:
        """Zero all but the first page, in every process. Linux also reclaims the memory."""
        try:
            self._pages.madvise(mmap.MADV_REMOVE, PAGE_SIZE)
        except AttributeError, OSError:  # Other systems, and sandboxes without MADV_REMOVE.
            self.bytes[PAGE_SIZE:] = 0


def map_received_range(descriptor: int, offset: int, size: int, access: int) -> mmap.mmap:
    """Map `size` bytes of `descriptor`, and close it."""
    try:
        return mmap.mmap(descriptor, size, access=access, offset=offset, trackfd=False)
    finally:
        os.close(descriptor)
