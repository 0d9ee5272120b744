"""A checksummed disk cache of prepared graphs and compiled models."""

import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _compute_checksum(path: Path, content: bytes) -> bytes:
    """Hash `content` with the name of `path`, so that a renamed cache file fails verification."""
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(content)
    return checksum.digest()


def read_cached_file(path: Path) -> bytes | None:
    """Return the content cached at `path`, or None if it is missing or corrupt."""
    with suppress(OSError), path.open("rb") as stream:
        checksum, content = stream.read(_CHECKSUM_BYTES), stream.read()
        if checksum == _compute_checksum(path, content):
            return content
    return None


def write_cached_file(path: Path, content: bytes) -> None:
    with suppress(OSError):  # A read-only cache directory only adds seconds to the next start.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as temporary_file:
            temporary_file.writelines([_compute_checksum(path, content), content])
        Path(temporary_file.name).replace(path)
