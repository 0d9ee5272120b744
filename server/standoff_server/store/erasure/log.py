"""The log of erasures and key revocations that a restore replays. It contains only pseudonyms."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from standoff_server.errors import SetupError

_LINE_PATTERN = re.compile(r"(gallery|subject|key) [0-9a-f]{16}|photo [0-9a-f]{16} \d+")


class LogReservation:
    """Preallocated space at the end of the log, for the lines of an uncommitted change.

    The lines are written after the commit, so the log never lists an erasure that failed. The
    space is allocated before the commit, so a full disk fails the change instead of the log.
    """

    def __init__(self, path: Path, lines: Iterable[str]) -> None:
        # The leading newline terminates any line that a crash truncated.
        self._content = "".join(f"\n{line}" for line in lines).encode() + b"\n"
        self._path = path
        with open(path, "ab", buffering=0, opener=_open_private_file) as file:
            self._end_offset, self._size = file.tell(), 0
            try:
                while self._size < len(self._content):
                    self._size += file.write(b" " * (len(self._content) - self._size))
                    self._end_offset = file.tell()
                os.fsync(file.fileno())
            except OSError:
                self.release_space()
                raise

    def write_lines(self) -> None:
        """Write the lines into the reserved space and sync the file."""
        with self._path.open("r+b") as file:
            file.seek(self._end_offset - self._size)
            file.write(self._content)
            file.flush()
            os.fsync(file.fileno())

    def release_space(self) -> None:
        """Truncate the reserved space, unless other lines follow it. Readers skip the padding."""
        if self._path.stat().st_size == self._end_offset:
            os.truncate(self._path, self._end_offset - self._size)


def _open_private_file(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class ErasureLog:
    def __init__(self, path: Path) -> None:
        self._path = path

    def create_file(self) -> None:
        self._path.touch(0o600)

    def reserve_lines(self, lines: Iterable[str]) -> LogReservation:
        return LogReservation(self._path, lines)

    def read_lines(self) -> set[str]:
        """Return the well-formed lines. Raise SetupError if a non-blank file has none."""
        text = self._path.read_text("utf-8-sig", "replace")
        lines = {line.strip() for line in text.splitlines()} - {""}
        valid_lines = set(filter(_LINE_PATTERN.fullmatch, lines))
        if lines and not valid_lines:
            raise SetupError(f"{self._path} is not an erasure log")
        return valid_lines
