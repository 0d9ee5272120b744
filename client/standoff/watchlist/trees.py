"""Readers for watchlists in a directory or zip: `<id>.jpg`, or one directory per subject."""

import os
import unicodedata
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from standoff.arrays import MAX_MESSAGE_BYTES
from standoff.errors import InvalidArgumentError
from standoff.inputs import read_file
from standoff.watchlist.rows import Watchlist, WatchlistOptions, WatchlistRow, is_photo_name

_IGNORED_NAMES = {"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini"}
_SUMMARY_BY_LAYOUT = {"flat": "ids from the files' names", "folders": "ids from the folders' names"}


@dataclass
class _FileTree:
    """The files, each with a function that reads it, and the directories of a source."""

    files: dict[PurePosixPath, Callable[[], bytes]] = field(default_factory=dict)
    directories: set[PurePosixPath] = field(default_factory=set)

    def list_photos(self, root: PurePosixPath) -> list[tuple[str, ...]]:
        """Return the path components of each photo, relative to `root`."""
        return [
            path.parts[len(root.parts) :]
            for path in self.files
            if is_photo_name(path.name) and path.is_relative_to(root)
        ]

    def find_single_directory(self, root: PurePosixPath) -> PurePosixPath | None:
        """Return the child directory of `root` that contains all of its photos, if any."""
        photos = self.list_photos(root)
        if len({parts[0] for parts in photos}) == 1 and len(photos[0]) > 1:
            return root / photos[0][0]
        return None

    def has_subject_directories(self, directory: PurePosixPath) -> bool:
        """Return whether all photos in `directory` are in subdirectories, and in more than one."""
        photos = self.list_photos(directory)
        return all(len(parts) > 1 for parts in photos) and len({parts[:-1] for parts in photos}) > 1


def _is_visible(path: PurePosixPath) -> bool:
    return not any(part.startswith(".") or part in _IGNORED_NAMES for part in path.parts)


def _normalize_subject_id(name: str) -> str:
    # macOS file names are NFD; normalize so that one name always gives one subject ID.
    return unicodedata.normalize("NFC", name)


def _detect_layout(tree: _FileTree, root: PurePosixPath, source: Path) -> str:
    """Return "flat" or "folders", or raise `InvalidArgumentError` if the layout is ambiguous."""
    photos = tree.list_photos(root)
    top_level_count = sum(len(parts) == 1 for parts in photos)
    directory_count = len({parts[0] for parts in photos if len(parts) > 1})
    if top_level_count and not directory_count:
        return "flat"
    if top_level_count > directory_count:
        raise InvalidArgumentError(
            f"{source} contains both top-level photos and directories of photos; pass --layout "
            "flat if the IDs are file names, or --layout folders if they are directory names"
        )
    return "folders"


def _build_row(
    tree: _FileTree, path: PurePosixPath, root: PurePosixPath, layout: str
) -> WatchlistRow:
    location = str(path)
    parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
    if layout == "folders" and len(parts) > 1:
        subdirectories = tuple(map(_normalize_subject_id, parts[1:-1]))
        return WatchlistRow(
            location,
            _normalize_subject_id(parts[0]),
            location,
            tree.files[path],
            subdirectories=subdirectories,
        )
    if not is_photo_name(path.name):
        return WatchlistRow(location, "", location, error="it is not a photo or a clip")
    if layout == "flat" and len(parts) == 1:
        return WatchlistRow(location, _normalize_subject_id(path.stem), location, tree.files[path])
    position = "in a folder, in a flat layout" if layout == "flat" else "not in a person's folder"
    return WatchlistRow(location, "", location, error=f"it is {position}")


def _build_watchlist(
    tree: _FileTree, root: PurePosixPath, source: Path, options: WatchlistOptions
) -> Watchlist:
    layout = options.layout or _detect_layout(tree, root, source)
    watchlist = Watchlist([], _SUMMARY_BY_LAYOUT[layout])
    for path in sorted(tree.files):
        row = _build_row(tree, path, root, layout)
        watchlist.rows.append(row)
        names = (*path.parts, path.stem) if row.error else row.subdirectories
        watchlist.mentions |= dict.fromkeys(names, str(path))
    nonempty_directories = {directory for path in tree.files for directory in path.parents}
    for directory in sorted(tree.directories - nonempty_directories):
        watchlist.mentions[directory.name] = str(directory)
        if directory.parent == root and layout == "folders":
            error = "it is empty, or cannot be opened"
            watchlist.rows.append(
                WatchlistRow(str(directory), _normalize_subject_id(directory.name), "", error=error)
            )
    return watchlist


def _scan_directory(
    tree: _FileTree, directory: Path, relative_path: PurePosixPath, ancestors: frozenset[str]
) -> None:
    """Add the contents of `directory` to `tree`, recursively.

    Unreadable entries are added too, so that they are refused and not treated as absent.
    """
    for path in directory.iterdir():
        child_path, target = relative_path / path.name, os.path.realpath(path)
        if not _is_visible(child_path) or target in ancestors:  # Skip symlink cycles.
            continue
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where it lacks permission)
            try:
                _scan_directory(tree, path, child_path, ancestors | {target})
            except OSError:
                tree.files[child_path / "*"] = partial(read_file, path)
            tree.directories.add(child_path)
        elif relative_path.parts or path.suffix or os.path.isfile(path):  # noqa: PTH113
            tree.files[child_path] = partial(_read_regular_file, path)
        else:  # a dangling symlink to a subject's directory
            tree.directories.add(child_path)


def _read_regular_file(path: Path) -> bytes:
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        raise InvalidArgumentError(f"{path} is not a regular file", "BAD_FILE")
    return read_file(path)


def read_directory(directory: Path, options: WatchlistOptions) -> Watchlist:
    tree, root = _FileTree(), PurePosixPath()
    _scan_directory(tree, directory, root, frozenset({os.path.realpath(directory)}))
    if (
        not options.layout
        and (single_directory := tree.find_single_directory(root))
        and tree.has_subject_directories(single_directory)
    ):
        raise InvalidArgumentError(
            f"all photos are in subdirectories of {directory / single_directory}; pass that "
            f"directory, or --layout folders if {single_directory} is one subject"
        )
    return _build_watchlist(tree, root, directory, options)


def _read_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.file_size > MAX_MESSAGE_BYTES:
        raise InvalidArgumentError(
            f"{member.filename} has {member.file_size:,} bytes; the limit is {MAX_MESSAGE_BYTES:,}",
            "TOO_LARGE",
        )
    try:
        return archive.read(member)
    except Exception as error:  # Corruption, encryption and method errors share no base class.
        raise InvalidArgumentError(
            f"cannot extract {member.filename}: {error}", "BAD_FILE"
        ) from None


def read_zip(path: Path, options: WatchlistOptions) -> Watchlist:
    try:
        archive = zipfile.ZipFile(path, metadata_encoding=options.encoding or "utf-8")
    except zipfile.BadZipFile as error:
        raise InvalidArgumentError(f"{path} is not a valid zip file: {error}") from None
    except UnicodeError:
        raise InvalidArgumentError(
            f"the names in {path} are not UTF-8; pass --encoding, such as cp437 or cp949"
        ) from None
    tree = _FileTree()
    for member in archive.infolist():
        member_name = member.filename.replace("\\", "/")
        name = PurePosixPath(member_name.lstrip("/"))
        if not name.parts or not _is_visible(name):
            continue
        if member_name.endswith("/"):
            tree.directories.add(name)
        else:
            tree.files[name] = partial(_read_zip_member, archive, member)
    return _build_watchlist(tree, _find_zip_root(tree, options.layout), path, options)


def _find_zip_root(tree: _FileTree, layout: str | None) -> PurePosixPath:
    """Return the watchlist's root in a zip, skipping the wrapper directories added by archivers."""
    root = PurePosixPath()
    while single_directory := tree.find_single_directory(root):
        has_subdirectories = any(len(parts) > 1 for parts in tree.list_photos(single_directory))
        # By default, a single directory of photos is flat at the top level, and a subject below it.
        may_be_subject = layout == "folders" or (layout is None and root.parts)
        if may_be_subject and not has_subdirectories:
            break
        root = single_directory
    return root
