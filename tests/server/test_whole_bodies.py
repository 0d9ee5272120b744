"""Bodies in whole photos and clips, with a fake person detector, and Detect."""

import numpy as np
import pytest

from standoff import Clip, InvalidArgumentError, PermissionDeniedError
from standoff_models.detection import person_detector
from standoff_models.detection.person_detector import DetectedBody
from tests.support import ENROLLED, assert_raises_reason, load_photo, make_body_image

LEFT, RIGHT = 40, 400
BACKGROUND_LEVEL = 90


def draw_scene(outfits_by_x, seed=0, faces_by_x=None):
    """Return a 640x480 frame with a 128x400 figure at each x, and a face on those given one."""
    frame = np.full((480, 640, 3), BACKGROUND_LEVEL, np.uint8)
    for x, outfit in outfits_by_x.items():
        frame[144:400, x : x + 128] = make_body_image(outfit, seed).repeat(2, 0).repeat(2, 1)
    for x, photo in (faces_by_x or {}).items():
        frame[:144, x : x + 128] = photo[18:162, 26:154]
    return frame


@pytest.fixture
def fake_detector(monkeypatch, body_backbone):
    """Replace the person detector with one that finds the figures of `draw_scene`."""

    def detect_figures(networks, image):
        return [
            DetectedBody(np.array([x, 0, 128, 400], np.float32), 0.99)
            for x in (LEFT, RIGHT)
            if image[144:400, x : x + 128].std() > 1
        ]

    monkeypatch.setattr(person_detector, "detect_bodies", detect_figures)


@pytest.mark.usefixtures("fake_detector")
def test_bodies_are_found_in_whole_photos_and_clips(client, gallery):
    empty_frame = draw_scene({})
    client.enroll(gallery, "a", draw_scene({LEFT: 1}), modality="body")
    client.enroll(gallery, "b", Clip([empty_frame, draw_scene({RIGHT: 2})]), modality="body")
    result = client.identify(gallery, [empty_frame, draw_scene({RIGHT: 1}, 1)], modality="body")
    assert (result.candidates[0].subject_id, result.box.x, result.frames) == ("a", RIGHT, 1)
    both = draw_scene({LEFT: 2, RIGHT: 1}, 2)
    results = client.identify_all(gallery, both, modality="body")
    assert {r.box.x: r.candidates[0].subject_id for r in results} == {LEFT: "b", RIGHT: "a"}
    assert len(client.detect(both, modality="body")) == 2
    with assert_raises_reason(InvalidArgumentError, "SEVERAL_PEOPLE"):
        client.enroll(gallery, "c", both, modality="body")
    for call in (
        client.identify,
        lambda *args, **options: client.enroll(gallery, *args, **options),
    ):
        with assert_raises_reason(InvalidArgumentError, "NOT_A_BODY"):
            call(gallery, empty_frame, modality="body")


@pytest.mark.usefixtures("fake_detector")
def test_clip_enrolls_face_with_its_own_body(client, gallery):
    faces = [load_photo(ENROLLED[0], index) for index in range(2)]
    clip = Clip([draw_scene({LEFT: 1, RIGHT: 2}, 0, {RIGHT: face}) for face in faces])
    for status in ("enrolled", "duplicate"):
        photos = client.enroll(gallery, "a", clip, with_body=True).photos
        assert [(photo.modality, photo.status) for photo in photos] == [
            *[("face", status)] * 2,
            *[("body", status)] * 2,
        ]
        assert status == "duplicate" or photos[-1].box.x == RIGHT
    portrait = draw_scene({}, 0, {LEFT: load_photo(ENROLLED[1])})
    face, body = client.enroll(gallery, "b", portrait, with_body=True).photos
    assert (face.status, body.reason) == ("enrolled", "NOT_A_BODY")


def test_detect_returns_every_face_without_a_gallery(client):
    detections = client.detect(np.hstack([load_photo(name) for name in ENROLLED[:2]]))
    assert sorted(round(detection.box.x / 180) for detection in detections) == [0, 1]
    for detection in detections:
        x, y, width, height = detection.box
        assert len(detection.landmarks) == 5
        assert all(x < u < x + width and y < v < y + height for u, v in detection.landmarks)
        assert detection.quality.overall > 0.5
        assert detection.template is None
    assert client.detect(draw_scene({})) == []


def test_detect_returns_importable_templates_only_with_export_role(server, client, gallery):
    (detection,) = client.detect(load_photo(ENROLLED[0]), include_templates=True)
    client.import_templates(gallery, ["a"], [detection.template], space=detection.space)
    assert client.identify(gallery, load_photo(ENROLLED[0], 1)).match.subject_id == "a"
    with server.connect(client.create_key("detect-only", ["match"])) as restricted_client:
        assert restricted_client.detect(load_photo(ENROLLED[0]))
        with assert_raises_reason(PermissionDeniedError, match="export"):
            restricted_client.detect(load_photo(ENROLLED[0]), include_templates=True)
