"""Benchmarks of `watch --bodies`: tracking on real and simulated video, and its cost.

python -m benchmarks.watch_bodies --street DIR --clip FILE --market DIR --lfw DIR
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import create_pipeline, describe_hardware, print_header, print_row
from benchmarks.crossings import run_crossing
from benchmarks.datasets import split_lfw
from benchmarks.tracking import run_tracker, score_body_tracks
from standoff import read_video
from standoff_models.imaging.directories import list_photos_by_subject
from standoff_models.tracking.geometry import ViewSettings

_SETTINGS = ViewSettings(tracks_bodies=True)
_STREET_SIZE, _STREET_SCALE, _STREET_STRIDE = (640, 360), 1 / 3, 3  # from 1080p at 30 a second
_CROSSING_COUNT = 50


def _read_street_labels(directory):
    """Return each frame's boxes by person, scaled and clipped to `_STREET_SIZE`."""
    labels = defaultdict(dict)
    for frame, person, *box in np.loadtxt(directory / "gt" / "gt.txt", delimiter=",")[:, :6]:
        corner, size = np.reshape(box, (2, 2)) * _STREET_SCALE
        start, end = np.maximum(corner, 0), np.minimum(corner + size, _STREET_SIZE)
        labels[int(frame)][int(person)] = np.concatenate([start, end - start])
    return labels


def report_street(pipeline, directory):
    paths = sorted((directory / "img1").glob("*.jpg"))[::_STREET_STRIDE]
    frames = [
        cv2.resize(cv2.imread(str(path)), _STREET_SIZE, interpolation=cv2.INTER_AREA)
        for path in paths
    ]
    run_tracker(pipeline, frames[:2], _SETTINGS)  # Loads the models.
    start_time = time.process_time()
    run = run_tracker(pipeline, frames, _SETTINGS)
    core_count = (time.process_time() - start_time) / (len(frames) / 10)
    labels = _read_street_labels(directory)
    scores = score_body_tracks(run, [labels[int(path.stem)] for path in paths])
    print_header("Street: sightings", "People covered", "IDF1", "Identity switches", "Cores")
    print_row(
        len(run.sightings),
        scores.covered_count,
        f"{scores.idf1:.2f}",
        scores.switch_count,
        f"{core_count:.2f}",
    )


def report_clip(pipeline, path):
    """List the sightings of a clip of 10 frames a second."""
    run = run_tracker(pipeline, read_video(path, None), _SETTINGS)
    print_header("Clip: start", "End", "Face seen")
    for sighting in run.sightings:
        print_row(sighting.start, sighting.end, "yes" if sighting.view.quality >= 0 else "no")


def report_crossings(pipeline, market, lfw):
    """Cross pairs of Market-1501 crops, of which one has an LFW face."""
    crops = sorted((market / "bounding_box_test").glob("0*.jpg"))
    crop_by_person = {path.name.split("_")[0]: path for path in crops}
    clothes = [cv2.imread(str(path)) for path in crop_by_person.values()]
    photos = [paths[0] for paths in list_photos_by_subject(lfw / "test").values()]
    results = [
        run_crossing(
            pipeline, cv2.imread(str(photos[seed])), *clothes[2 * seed : 2 * seed + 2], seed
        )
        for seed in range(_CROSSING_COUNT)
    ]
    print_header("Simulated crossings", "Named once", "With the name on the other body")
    print_row(
        len(results),
        sum(named_count == 1 for named_count, _ in results),
        sum(wrong_count > 0 for _, wrong_count in results),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--street", type=Path, help="the directory of MOT15's ADL-Rundle-6")
    parser.add_argument("--clip", type=Path, help="one-by-one-person-detection.mp4")
    parser.add_argument("--market", type=Path, help="the directory of Market-1501, for crossings")
    parser.add_argument("--lfw", type=split_lfw, help="the directory of LFW, for crossings")
    args = parser.parse_args()
    if bool(args.market) != bool(args.lfw):
        parser.error("the crossings need both --market and --lfw")
    print(describe_hardware())
    cv2.setNumThreads(1)
    pipeline = create_pipeline()
    if args.street:
        report_street(pipeline, args.street)
    if args.clip:
        report_clip(pipeline, args.clip)
    if args.market:
        report_crossings(pipeline, args.market, args.lfw)


if __name__ == "__main__":
    main()
