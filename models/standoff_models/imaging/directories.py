"""Listing of image files in a directory tree."""

from pathlib import Path

from standoff_models.errors import InputError

_IMAGE_SUFFIXES = {
    ".avif", ".bmp", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif",
    ".tiff", ".webp",
}  # fmt: skip


def list_photos(directory: Path) -> list[Path]:
    """Return the sorted paths of all images under `directory`, excluding hidden files."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    return sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in _IMAGE_SUFFIXES and not path.name.startswith(".")
    )


def list_photos_by_subject(directory: Path) -> dict[str, list[Path]]:
    """Return the image paths under each subdirectory of `directory`, keyed by its name."""
    paths_by_subject: dict[str, list[Path]] = {}
    for path in list_photos(directory):
        if path.parent != directory:
            paths_by_subject.setdefault(path.relative_to(directory).parts[0], []).append(path)
    if not paths_by_subject:
        raise InputError(f"{directory} contains no photos in the layout <person>/<photo>")
    return paths_by_subject
