"""False positives from shared attributes and defects, on the London Set with simulated defects."""

import csv
import json

import cv2
import numpy as np
import pytest

from benchmarks.false_alarms import add_fisheye
from standoff import Frame, InvalidArgumentError, TrackFrame
from standoff_models.arrays import to_pixels
from standoff_models.detection.alignment import CHIP_LANDMARKS
from standoff_models.detection.people import Crop, InputImage, LocatedFace
from standoff_models.encoding import encoders
from standoff_models.evaluation.conditions import center_face
from standoff_models.imaging.images import encode_jpeg, read_image
from standoff_models.modalities import Modality
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.pipeline import Pipeline
from standoff_models.simulation.defects import DEFECTS, draw_cartoon_face
from tests.support import (
    ENROLLED,
    MODELS_DIRECTORY,
    assert_raises_reason,
    load_degraded_photo,
    load_photo,
    run_server,
)

SUBJECT_A, SUBJECT_B, SUBJECT_C = ENROLLED[:3]
BOX = (42, 28, 95, 124)


@pytest.fixture(scope="module")
def london_photos(pipeline, shared_data):
    """Return each subject's neutral and smiling photos, cropped as `DEFECTS` expects."""
    locate = pipeline.modalities[Modality.FACE].locate_primary
    return {
        directory.name: [
            center_face(locate(InputImage((directory / f"{expression}.jpg").read_bytes())))
            for expression in ("neutral", "smiling")
        ]
        for directory in sorted(shared_data("london").glob("[0-9]*"))
    }


@pytest.fixture(scope="module")
def enrolled_ids(client, london_photos):
    """Enroll the first 30 subjects in a gallery `london` and yield their IDs."""
    client.create_gallery("london", default_fpir=0.01)
    for subject_id in list(london_photos)[:30]:
        client.enroll("london", subject_id, london_photos[subject_id][0])
    yield list(london_photos)[:30]
    client.delete_gallery("london")


def identify_subject_ids(client, gallery, probes):
    results = client.identify_many(gallery, probes, fpir=0.01)
    return [getattr(getattr(result, "match", None), "subject_id", None) for result in results]


def apply_defect(defect, images):
    return [DEFECTS[defect](image, np.random.default_rng(3)) for image in images]


def test_non_mated_probes_of_same_demographic_group_do_not_match(
    client, gallery, london_photos, shared_data
):
    with (shared_data("london") / "london_info.csv").open() as stream:
        rows = [row for row in csv.DictReader(stream) if row["face_eth"] != "white"]
    subject_ids = [
        subject_id
        for subject_id in london_photos
        if subject_id in {row["face_id"][-3:] for row in rows}
    ]
    for subject_id in subject_ids[::2]:
        client.enroll(gallery, subject_id, london_photos[subject_id][0])
    assert (
        identify_subject_ids(
            client, gallery, [london_photos[subject_id][1] for subject_id in subject_ids[::2]]
        )
        == subject_ids[::2]
    )
    assert not any(
        identify_subject_ids(
            client, gallery, [london_photos[subject_id][1] for subject_id in subject_ids[1::2]]
        )
    )


@pytest.mark.parametrize(
    ("defect", "defective_count"),
    [
        ("dark", 5),
        ("upside-down", 5),
        ("squeezed", 5),
        ("sunglasses", 5),
        ("dark", 30),
        ("upside-down", 30),
        ("squeezed", 30),
        ("sunglasses", 30),
    ],
)
def test_shared_defect_does_not_cause_false_matches(
    client, gallery, pipeline, london_photos, enrolled_ids, defect, defective_count
):
    if defective_count < len(enrolled_ids):
        client.import_templates(
            gallery, *(part[defective_count:] for part in client.export_templates("london"))
        )
    for index, image in enumerate(
        apply_defect(
            defect, [london_photos[subject_id][0] for subject_id in enrolled_ids[:defective_count]]
        )
    ):
        try:
            client.enroll(gallery, f"defective {index}", image)
        except InvalidArgumentError as error:
            if error.reason == "DISTORTED" and defective_count == len(enrolled_ids):
                # An earlier release would have stored it.
                vectors = pipeline.encode_reference(Modality.FACE, InputImage(image)).vectors
                client.import_templates(gallery, [f"defective {index}"], vectors)
    assert client.get_gallery(gallery).subjects >= 25
    non_mated_probes = apply_defect(
        defect, [photos[1] for photos in list(london_photos.values())[-20:]]
    )
    assert sum(map(bool, identify_subject_ids(client, gallery, non_mated_probes))) <= 1


def test_named_camera_corrects_for_a_shared_lens(server, client, gallery, pipeline, london_photos):
    photos = list(london_photos.values())
    references = [add_fisheye(neutral) for neutral, _ in photos[:5]]
    templates = [
        pipeline.encode_reference(Modality.FACE, InputImage(image)).vectors[0]
        for image in references
    ]
    client.import_templates(gallery, list("abcde"), np.array(templates))
    strangers = [add_fisheye(smiling) for _, smiling in photos[5:45]]

    def count_matches(results):
        return sum(result.decision == "match" for result in results)

    options = {"fpir": 0.01, "camera": gallery[-40:]}
    assert count_matches(client.identify_many(gallery, strangers[:20], **options)) > 0
    results = client.identify_many(gallery, strangers[20:], **options)
    assert (count_matches(results), results[0].rate_basis) == (0, "camera")
    mated, *non_mated = (
        client.verify(probe, references[0], fmr=0.01, camera=options["camera"])
        for probe in (add_fisheye(photos[0][1]), *strangers[:8])
    )
    assert (mated.decision, count_matches(non_mated)) == ("match", 0)
    with server.connect(client.create_key("other-lens", ["match"])) as other_client:
        assert other_client.identify(gallery, strangers[0], **options).rate_basis == "calibration"


def test_underexposed_stored_templates_do_not_cause_false_matches(
    client, gallery, pipeline, london_photos
):
    face_models = pipeline.modalities[Modality.FACE]
    located_faces = (
        face_models.locate_primary(InputImage(photos[0]))
        for photos in list(london_photos.values())[:25]
    )
    chips = [to_pixels(face_models.align_chip(face).pixels * 0.1) for face in located_faces]
    clipped = np.clip(chips[:5], 21, 232)  # The input range of the int8 encoder in 0.1.0.
    templates = encoders.encode_chips(pipeline.networks, Role.FACE_ENCODER, clipped)
    assert (templates @ templates.T).mean() > 0.5
    client.import_templates(gallery, list("abcde"), templates)
    assert not any(
        identify_subject_ids(client, gallery, [Frame(chip, aligned=True) for chip in chips[5:]])
    )


def embed_in_4k_frame(image):
    frame = np.full((2160, 3840, 3), 110, np.uint8)
    frame[1040:1104, 2060:2124] = cv2.resize(image, (64, 64), interpolation=cv2.INTER_AREA)
    return frame


@pytest.mark.parametrize(
    ("transform", "probe_count"),
    [
        (lambda image: to_pixels(image * 0.12), 10),
        (lambda image: np.rot90(image, 1), 10),
        (lambda image: np.rot90(image, 2), 10),
        (lambda image: np.rot90(image, 3), 10),
        (embed_in_4k_frame, 2),
    ],
    ids=["dark", "left", "upside-down", "right", "small-in-4k"],
)
def test_dark_rotated_and_small_probes_match(
    client, london_photos, enrolled_ids, transform, probe_count
):
    probes = [
        encode_jpeg(np.ascontiguousarray(transform(london_photos[subject_id][1])), 90)
        for subject_id in enrolled_ids[:probe_count]
    ]
    assert identify_subject_ids(client, "london", probes) == enrolled_ids[:probe_count]


def test_rotated_image_returns_all_faces_in_original_coordinates(client):
    pair = np.hstack([load_photo(SUBJECT_A, 1), load_photo(SUBJECT_B, 1)])
    results = client.identify_all("staff", np.rot90(pair))
    box_tops = {result.match.subject_id: result.box.y for result in results}
    assert box_tops[SUBJECT_B] < 180 < box_tops[SUBJECT_A]
    assert client.identify("staff", np.rot90(load_photo(SUBJECT_A, 1), 2), box=BOX).match


def test_subject_enrolled_under_two_ids_still_matches(client, gallery, london_photos, enrolled_ids):
    client.import_templates(gallery, *client.export_templates("london"))
    client.enroll(gallery, "again", cv2.flip(london_photos[enrolled_ids[0]][0], 1), insist=True)
    assert client.identify(gallery, london_photos[enrolled_ids[0]][1]).match.subject_id in (
        "again",
        enrolled_ids[0],
    )


def make_wall_image(seed):
    noise = np.random.default_rng(seed).normal(140, 30, (180, 180, 3)).astype(np.float32)
    image = to_pixels(cv2.GaussianBlur(noise, (0, 0), 1))
    image[::20] = image[:, ::45] = 60
    return image


@pytest.mark.parametrize(
    "hint", [{"box": BOX}, {"landmarks": CHIP_LANDMARKS + 34}, {"aligned": True}]
)
def test_non_face_is_rejected_with_any_hint(client, gallery, hint):
    with assert_raises_reason(InvalidArgumentError, "NOT_A_FACE"):
        client.enroll(gallery, "wall", Frame(make_wall_image(0), **hint))
    with assert_raises_reason(InvalidArgumentError, "NOT_A_FACE", "the reference"):
        client.verify(Frame(make_wall_image(1), **hint), Frame(make_wall_image(0), **hint))


def test_real_face_is_enrolled_with_any_hint(client, gallery, pipeline):
    face_models = pipeline.modalities[Modality.FACE]
    face = face_models.locate_primary(InputImage(image := load_photo(SUBJECT_A)))
    chip = Frame(face_models.align_chip(face).pixels, aligned=True)
    photos = [Frame(image, box=BOX), Frame(image, landmarks=face.landmarks), chip]
    assert {result.status for result in client.enroll(gallery, SUBJECT_A, photos).photos} == {
        "enrolled"
    }


def test_enroll_rejects_cartoon_faces(client, gallery):
    cartoons = [
        encode_jpeg(draw_cartoon_face(np.random.default_rng(seed)), 85) for seed in range(12)
    ]
    _, *results = client.enroll(gallery, SUBJECT_A, [load_photo(SUBJECT_A), *cartoons]).photos
    assert {result.reason for result in results} <= {"NOT_A_FACE", "NO_FACE"}
    assert any("drawn" in result.message for result in results)


def test_stored_crops_are_assessed_with_current_quality_checks(pipeline):
    face = pipeline.modalities[Modality.FACE].locate_primary(InputImage(load_photo(SUBJECT_A)))
    crop = face.extract_crop()

    def get_quality_flag(image):
        error = pipeline.find_quality_issue(
            Modality.FACE, Crop(encode_jpeg(image, 92), crop.landmarks)
        )
        return error and error.reason

    image = read_image(crop.jpeg)
    assert get_quality_flag(image) is None
    assert get_quality_flag(to_pixels(image * 0.12)) == "DARK"
    assert get_quality_flag(cv2.rotate(image, cv2.ROTATE_180)) == "NOT_UPRIGHT"
    assert get_quality_flag(cv2.resize(make_wall_image(0), (256, 256))) == "NOT_A_FACE"
    assert (
        get_quality_flag(
            read_image(
                LocatedFace(load_photo(SUBJECT_A) // 8, face.box, face.landmarks)
                .extract_crop()
                .jpeg
            )
        )
        is None
    )


def test_non_mated_subject_does_not_inherit_track_match(client, london_photos, enrolled_ids):
    mated, non_mated = london_photos[enrolled_ids[0]][1], list(london_photos.values())[-1][1]
    frames = [mated] * 6 + [non_mated] + [mated] * 2 + [non_mated] * 6
    updates = client.identify_stream("london", [TrackFrame("a", "1", frame) for frame in frames])
    assert [bool(update.result.match) for update in updates] == [True] * 10 + [False] * 5


def test_identify_rejects_mixed_subjects_and_drops_outlier_frame(client):
    first, second, third = (
        load_degraded_photo(subject_id, "track") for subject_id in (SUBJECT_A, SUBJECT_B, SUBJECT_C)
    )
    for frames in (
        first + second,
        first[:3] + second[:3] + third[:3],
        [load_photo(SUBJECT_A), load_photo(SUBJECT_C)],
    ):
        with assert_raises_reason(InvalidArgumentError, "SEVERAL_PEOPLE"):
            client.identify("staff", frames)
    result = client.identify("staff", [*first, load_photo(SUBJECT_C)])
    assert (result.frames, result.candidates[0].subject_id) == (8, SUBJECT_A)


def test_stale_calibration_is_reported_in_log_and_info(pipeline, tmp_path, caplog):
    stale_calibration = {"source": "our doors", "models": "0123456789abcdef", "tails": []}
    manifest = {"format": 1, "name": "site", "calibration": {"face": stale_calibration}}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    site_pipeline = Pipeline(ModelRegistry([tmp_path], MODELS_DIRECTORY), pipeline.runtime)
    with run_server(site_pipeline, tmp_path / "data") as server:
        message = server.client.info().stale_calibrations["face"]
    assert "'our doors' in pack 'site' no longer fits" in message
    assert message in caplog.text
