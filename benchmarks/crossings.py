"""Simulated people who cross in front of a camera, with a simulated person detector."""

from contextlib import contextmanager
from unittest import mock

import cv2
import numpy as np

from benchmarks.tracking import NearestTemplateGalleries, run_tracker
from standoff_models.detection import person_detector
from standoff_models.detection.people import InputImage
from standoff_models.modalities import Modality
from standoff_models.tracking.body_features import compute_iou
from standoff_models.tracking.geometry import ViewSettings

_FRAME_WIDTH, _FRAME_HEIGHT, _FRAME_COUNT = 384, 224, 31
_BODY_WIDTH, _BODY_HEIGHT, _HEAD_SIZE = 72, 200, 72
_MAX_VISIBLE_IOU = 0.45  # with the body in front, above which a body is not detected
_BOX_NOISE_PIXELS = 2


def render_people(*people):
    """Return a frame and its bodies' boxes. Each person is (x, clothes, face photo or None)."""
    frame, boxes = np.full((_FRAME_HEIGHT, _FRAME_WIDTH, 3), 110, np.uint8), []
    for x, clothes, photo in people:
        body = frame[12 : 12 + _BODY_HEIGHT, round(x) : round(x) + _BODY_WIDTH]
        body[:] = cv2.resize(clothes, (_BODY_WIDTH, _BODY_HEIGHT))
        if photo is not None:
            body[:_HEAD_SIZE] = cv2.resize(photo, (_HEAD_SIZE,) * 2, interpolation=cv2.INTER_AREA)
        boxes.append(np.array([x, 12, _BODY_WIDTH, _BODY_HEIGHT], np.float32))
    return frame, boxes


@contextmanager
def simulate_detector(scenes, seed=0):
    """Replace the person detector with the noisy boxes of `scenes`, from `render_people`."""
    rng, boxes_by_frame = np.random.default_rng(seed), {f.tobytes(): b for f, b in scenes}

    def detect_bodies(networks, image, min_confidence):
        boxes = boxes_by_frame[image.tobytes()]
        return [
            person_detector.DetectedBody(box + rng.normal(0, _BOX_NOISE_PIXELS, 4).astype("f"), 1)
            for index, box in enumerate(boxes)
            if all(compute_iou(box, front) <= _MAX_VISIBLE_IOU for front in boxes[index + 1 :])
        ]

    with mock.patch.object(person_detector, "detect_bodies", detect_bodies):
        yield


def _simulate_paths(rng):
    """Return two people's x in each frame. They meet, and then pass or else both turn back."""
    meeting_frame, pause = rng.uniform(11, 15), rng.choice([0, 0, 4])
    frames = np.arange(_FRAME_COUNT)
    steps = frames - np.clip(frames, meeting_frame, meeting_frame + pause)
    steps = -np.abs(steps) if rng.random() < 0.3 else steps
    limit = _FRAME_WIDTH - _BODY_WIDTH
    speeds = rng.uniform(6, 12, 2) * (1, -1) * rng.choice([1, -1])
    return [np.clip(limit / 2 + speed * steps, 0, limit) for speed in speeds]


def run_crossing(pipeline, photo, clothes, other_clothes, seed):
    """Cross the person in `photo` with another, showing the face only before or only after.

    Returns:
        The number of sightings with the name, and of frames in which it is on the other body.
    """
    rng = np.random.default_rng(seed)
    face_frames = range(4) if rng.random() < 0.5 else range(_FRAME_COUNT - 4, _FRAME_COUNT)
    own_index = int(rng.integers(2))  # 1 is in front
    scenes = []
    for index, (x, other_x) in enumerate(zip(*_simulate_paths(rng), strict=True)):
        people = [(other_x, other_clothes, None)]
        people.insert(own_index, (x, clothes, photo if index in face_frames else None))
        scenes.append(render_people(*people))
    probe = pipeline.encode_probe(Modality.FACE, [InputImage(photo)])
    settings = ViewSettings(is_upright=True, tracks_bodies=True)
    with simulate_detector(scenes, seed):
        frames = (frame for frame, _ in scenes)
        run = run_tracker(pipeline, frames, settings, NearestTemplateGalleries([probe.template]))
    named_ids = {item.id for item in run.sightings if item.results[0].subject is not None}
    wrong_frame_count = sum(
        compute_iou(person.body_box, boxes[1 - own_index]) >= 0.5
        and compute_iou(person.body_box, boxes[own_index]) < 0.3
        for people, (_, boxes) in zip(run.people_by_frame, scenes, strict=True)
        for person in people
        if person.sighting_id in named_ids and person.body_box is not None
    )
    return len(named_ids), wrong_frame_count
