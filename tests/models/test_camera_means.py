"""A camera's mean template is available only as a statistic of many people."""

import numpy as np

from standoff_models.arrays import l2_normalize
from standoff_models.calibration.cameras import MIN_FACE_COUNT, CameraMeans, CameraObservation
from tests.support import make_unit_vectors

LENS_OFFSET = 0.7 * make_unit_vectors(1, 99)[0]


def observe_faces(cameras, templates, reference_key=None):
    cameras.add_observations([CameraObservation("a", item, reference_key) for item in templates])
    return cameras.get_means(["a"])[0]


def test_mean_needs_the_minimum_face_count_and_belongs_to_one_camera():
    cameras, faces = CameraMeans(), l2_normalize(make_unit_vectors(MIN_FACE_COUNT) + LENS_OFFSET)
    assert observe_faces(cameras, faces[:-1]) is None
    assert l2_normalize(observe_faces(cameras, faces[-1:])) @ l2_normalize(LENS_OFFSET) > 0.8
    assert cameras.get_means(["b"]) == [None]


def test_one_person_gives_no_mean():
    frames = l2_normalize(make_unit_vectors(1, 1) + 0.6 * make_unit_vectors(100))
    assert observe_faces(CameraMeans(), frames) is None


def test_poor_frames_of_a_regular_user_give_no_mean():
    cameras, user = CameraMeans(), make_unit_vectors(1, 1)
    observe_faces(cameras, np.repeat(user, 100, axis=0), reference_key=7)
    assert observe_faces(cameras, l2_normalize(user + 1.5 * make_unit_vectors(40))) is None


def test_mean_follows_a_changed_lens():
    cameras = CameraMeans()
    observe_faces(cameras, l2_normalize(make_unit_vectors(900) + LENS_OFFSET))
    assert observe_faces(cameras, make_unit_vectors(2500, 1)) @ LENS_OFFSET < 0.05
