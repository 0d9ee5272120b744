"""Real small faces: ChokePoint's people far from the door, and as they pass the camera."""

import csv
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

SMALL_WIDTH, NEAR_WIDTH = 34, 70  # pixels of width
FIRST_LABEL = 842  # the labels' number for the frame in 00000000.jpg
MIN_FRAME_GAP = 5  # frames
DISTRACTOR_COUNT = 1500
FIRST_TEST_PHOTO = 21001  # Earlier FairFace photos are for training and calibration.
CHILDREN = ("0-2", "3-9", "03-Sep", "10-19", "Oct-19")


def read_tracks(frames, labels):
    """Return each subject's (path, box) pairs in time order."""
    faces_by_subject = defaultdict(list)
    for line in Path(labels).read_text().splitlines()[1:]:
        number, _, *faces = map(float, line.split())
        path = Path(frames) / f"{int(number) - FIRST_LABEL:08}.jpg"
        for person, *box, is_face, _ in np.reshape(faces, (-1, 7)):
            if is_face and path.exists():
                faces_by_subject[int(person)].append((path, np.array(box)))
    return faces_by_subject


def crop_face(path, box):
    """Return the face in `box` with a margin, as a lossless PNG."""
    left, top = np.maximum(box[:2] - 0.4 * box[2:], 0).astype(int)
    right, bottom = np.ceil(box[:2] + 1.4 * box[2:]).astype(int)
    return cv2.imencode(".png", cv2.imread(str(path))[top:bottom, left:right])[1].tobytes()


def select_enrollment_frames(track):
    """Select two enrollment frames, at least `MIN_FRAME_GAP` apart, closest to `NEAR_WIDTH`.

    In wider boxes the camera sees mostly the top of the head.
    """
    by_width = sorted(track, key=lambda face: abs(face[1][2] - NEAR_WIDTH))
    first = int(by_width[0][0].stem)
    distant_faces = (face for face in by_width if abs(int(face[0].stem) - first) >= MIN_FRAME_GAP)
    return [by_width[0], next(distant_faces)]


def read_subjects(frames, labels):
    """Return each subject's two enrollment photos, and every small face as a probe."""
    return [
        (
            [crop_face(*face) for face in select_enrollment_frames(track)],
            [crop_face(path, box) for path, box in track if box[2] < SMALL_WIDTH],
        )
        for track in read_tracks(frames, labels).values()
    ]


def list_distractors(fairface):
    """Return the paths of FairFace test adults, who fill the gallery."""
    with (Path(fairface) / "fairface_label_train.csv").open() as file:
        rows = [*csv.DictReader(file)][FIRST_TEST_PHOTO - 1 :]
    adults = [row["file"] for row in rows if row["age"] not in CHILDREN]
    return [Path(fairface) / name for name in adults[:DISTRACTOR_COUNT]]
