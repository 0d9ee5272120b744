"""Synthetic camera frames, and accessors for sightings."""

import numpy as np

from tests.support import load_photo

_FRAME_SHAPE = (240, 480, 3)


def make_scene(*placements):
    """Compose a frame from `placements`, each a subject ID and the x offset of its photo."""
    image = np.full(_FRAME_SHAPE, 110, np.uint8)
    for subject_id, left in placements:
        image[30:210, left : left + 180] = load_photo(subject_id)
    return image


def make_standing_frames(subject_id, frame_count, left=150):
    """Yield frames of a stationary subject, with sensor noise and up to 2 px of jitter."""
    rng = np.random.default_rng(0)
    for _ in range(frame_count):
        image = make_scene((subject_id, left + rng.integers(-2, 3)))
        yield np.clip(image + rng.normal(0, 2, (*_FRAME_SHAPE[:2], 1)), 0, 255).astype(np.uint8)


def make_walking_frames(subject_id, frame_count=12):
    return [make_scene((subject_id, left)) for left in np.linspace(0, 300, frame_count).astype(int)]


def make_empty_frames(frame_count):
    return [make_scene()] * frame_count


def get_subject_id(sighting):
    return sighting.match.subject_id if sighting.match else None


def get_final_sightings(sightings):
    return sorted(
        (sighting for sighting in sightings if sighting.final), key=lambda sighting: sighting.start
    )


def get_final_subject_ids(sightings):
    return [get_subject_id(sighting) for sighting in get_final_sightings(sightings)]
