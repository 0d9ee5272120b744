"""Splits of LFW and Market-1501 into disjoint subjects. The data is never committed."""

import sys
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from standoff_models.evaluation.datasets import ImageSample
from standoff_models.evaluation.trials import map_parallel, simulate_frames
from standoff_models.imaging.directories import list_photos, list_photos_by_subject

CACHE_DIRECTORY = Path(__file__).parent.parent / ".cache" / "evaluation"
CONDITIONS = ("clean", "near", "far", "tilt-heavy", "track", "tilt-heavy-track")


def split_lfw(source):
    """Write directories of 180 px center crops for the names from A to L, and return their root.

    Subjects with two photos alternate between test and development (used to choose settings).
    Those with one photo are for calibration, or are distractors.
    """
    root = CACHE_DIRECTORY / "lfw"
    if not root.exists():
        people = [
            (name, path)
            for name, path in list_photos_by_subject(Path(source)).items()
            if name[0] <= "L"
        ]
        several, single = (
            [row for row in people if (len(row[1]) > 1) == has_several] for has_several in (1, 0)
        )
        parts = {
            "test": several[::2],
            "development": several[1::2],
            "calibration": single[::2][:1000],
            "distractors": single[1::2][:1000],
        }
        for part, rows in parts.items():
            for name, photos in rows:
                (directory := CACHE_DIRECTORY / "incomplete" / part / name).mkdir(
                    parents=True, exist_ok=True
                )
                for photo in photos[:2]:
                    crop = cv2.imread(str(photo))[35:215, 35:215]
                    cv2.imwrite(str(directory / photo.name), crop, [cv2.IMWRITE_JPEG_QUALITY, 90])
        (CACHE_DIRECTORY / "incomplete").rename(root)
    return root


def simulate_condition(paths, condition, draw=0):
    """Return each photo's frames under `condition` as bytes, cached on disk."""

    def load_frames(path):
        directory = (
            CACHE_DIRECTORY
            / "simulated"
            / f"{condition}-{draw}"
            / f"{path.parent.name}-{path.stem}"
        )
        if not directory.exists():
            images = simulate_frames(ImageSample((path,)), condition, draw)
            directory.mkdir(parents=True)
            for index, image in enumerate(images):
                (directory / f"{index}.jpg").write_bytes(image.source)
        return [file.read_bytes() for file in sorted(directory.iterdir())]

    return map_parallel(load_frames, paths, f"Simulating {condition}")


def _link_photos(directory, photos):
    directory.mkdir(parents=True)
    for index, photo in enumerate(photos):
        (directory / f"{index:02}-{photo.name}").symlink_to(photo.resolve())


def split_market(source):
    """Split identities up to 750 into 50 training, 200 test and 300 calibration subjects.

    A test subject has six enrolled crops, and up to two probes from another camera.
    """
    root, rng = CACHE_DIRECTORY / "market", np.random.default_rng(0)
    if root.exists():
        return root
    photos_by_part = []
    for part in ("train", "test"):
        photos_by_part.append(defaultdict(list))
        for photo in sorted((Path(source) / f"bounding_box_{part}").glob("0*.jpg")):
            if 0 < int(photo.name[:4]) <= 750:
                photos_by_part[-1][photo.name[:4]].append(photo)
    training = rng.permutation(
        [name for name, photos in photos_by_part[0].items() if len(photos) >= 20]
    )[:50]
    for name in training:
        _link_photos(root / "train" / name, rng.permutation(photos_by_part[0][name])[:20])
    for name in [name for name in photos_by_part[0] if name not in training][:300]:
        _link_photos(root / "calibration" / name, rng.permutation(photos_by_part[0][name])[:3])
    test_count = 0
    for name, photos in photos_by_part[1].items():
        camera = rng.choice(sorted({photo.name[6] for photo in photos}))
        probes, others = (
            [path for path in photos if (path.name[6] == camera) == is_probe_camera]
            for is_probe_camera in (1, 0)
        )
        if len(others) >= 6 and test_count < 200:
            _link_photos(
                root / "test" / name, [*rng.permutation(others)[:6], *rng.permutation(probes)[:2]]
            )
            test_count += 1
    return root


def link_thermal_non_mated(puj):
    """Link a paired dataset with no mated pairs: real thermal faces, and LFW's photos."""
    root = CACHE_DIRECTORY / "thermal"
    if not root.exists():
        people = defaultdict(list)
        for part in ("GalleryPristine", "ProbePristine"):
            for photo in list_photos(Path(puj) / part):
                people[photo.name.split("_")[0]].append(photo)
        for name, photos in people.items():
            _link_photos(root / "thermal" / name, photos)
        for name, photos in list_photos_by_subject(CACHE_DIRECTORY / "lfw" / "calibration").items():
            _link_photos(root / "visible" / name, photos)
    return root


if __name__ == "__main__":
    splits = {"lfw": split_lfw, "market": split_market, "thermal": link_thermal_non_mated}
    print(splits[sys.argv[1]](sys.argv[2]))
