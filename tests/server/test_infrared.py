import cv2
import numpy as np
import pytest

from standoff import InvalidArgumentError, NoFaceError, Stokes
from standoff_models import thermal
from standoff_models.detection.people import InputImage
from standoff_models.imaging import palettes
from standoff_models.modalities import Modality
from standoff_models.simulation import emission
from standoff_models.simulation.canvas import Portrait
from tests.support import ENROLLED, assert_raises_reason, encode_image, load_photo


def simulate_infrared(pipeline, subject_id, render):
    face = pipeline.modalities[Modality.FACE].locator.locate_primary(
        InputImage(load_photo(subject_id))
    )
    return render(Portrait.from_image(face.image, face.landmarks), np.random.default_rng(0))


def test_every_thermal_format_ranks_same_subject_first(client, pipeline):
    temperatures = simulate_infrared(pipeline, ENROLLED[0], emission.render_thermal_image)
    gray = thermal.stretch_contrast(temperatures)
    counts = (13_600 + temperatures * 180).astype(np.uint16)
    expected = client.identify("staff", temperatures, modality="thermal").candidates[0]
    probes = [
        counts,
        encode_image(counts),
        encode_image(counts, ".tiff"),
        encode_image(temperatures, ".tiff"),
    ]
    probes += [gray, 255 - gray, encode_image(cv2.cvtColor(gray, cv2.COLOR_GRAY2BGR))]
    probes += [
        encode_image(palettes.get_palette(palette_name)[gray])
        for palette_name in ("iron", "rainbow")
    ]
    for probe in probes:
        top_candidate = client.identify("staff", probe, modality="thermal").candidates[0]
        assert top_candidate.subject_id == expected.subject_id
        assert top_candidate.score == pytest.approx(expected.score, abs=0.1)


@pytest.mark.parametrize("modality", ["thermal", "polarimetric"])
def test_simulated_infrared_rank1_rate_exceeds_chance(client, pipeline, modality):
    rank1_count = 0
    for subject_id in ENROLLED:
        planes = simulate_infrared(pipeline, subject_id, emission.render_stokes_image).transpose(
            2, 0, 1
        )
        result = client.identify("staff", Stokes(*planes), modality=modality)
        rank1_count += result.candidates[0].subject_id == subject_id
        assert result.rate_basis == ("gallery" if modality == "polarimetric" else "calibration")
    assert rank1_count >= 10


def test_stokes_planes_angles_and_mosaic_give_similar_scores(client, pipeline):
    planes = (
        simulate_infrared(pipeline, ENROLLED[0], emission.render_stokes_image)
        .repeat(2, 0)
        .repeat(2, 1)
    )
    s0, s1, s2 = cv2.GaussianBlur(planes, (0, 0), 2).transpose(2, 0, 1)
    angles = [(s0 + s1) / 2, (s0 + s2) / 2, (s0 - s1) / 2, (s0 - s2) / 2]
    mosaic = angles[0].copy()
    for (row, column), index in {(0, 0): 2, (0, 1): 1, (1, 0): 3}.items():
        mosaic[row::2, column::2] = angles[index][row::2, column::2]
    probes = [Stokes(s0, s1, s2), Stokes.from_angles(*angles), Stokes.from_mosaic(mosaic)]
    scores = [
        client.verify(probe, load_photo(ENROLLED[0]), modality="polarimetric").score
        for probe in probes
    ]
    assert scores[1] == pytest.approx(scores[0], abs=0.02)
    assert scores[2] == pytest.approx(scores[0], abs=0.1)


def test_invalid_stokes_data_is_rejected(client):
    plane = np.ones((64, 64), np.float32)
    for message_pattern, probe in {
        "differ in size": Stokes(plane, plane, plane[1:]),
        "NaN": Stokes(plane, plane * np.nan, plane),
        "must be even": Stokes.from_mosaic(plane[1:]),
        "must be Stokes": plane,
        "no face": Stokes(plane * 0, plane, -plane),
    }.items():
        with assert_raises_reason(InvalidArgumentError, match=message_pattern):
            client.identify("staff", probe, modality="polarimetric")
    dolp = thermal.degree_of_polarisation(np.array([[[10.0, -3, 4], [0, 1, 1]]]))
    assert dolp.tolist() == [[0.5, 0]]


def test_real_thermal_faces_filling_frame_are_detected(client, shared_data):
    paths = sorted((shared_data("speakingfaces") / "thermal").glob("t2v_*.png"))
    assert len(paths) == 8
    for path in paths:
        assert client.identify("staff", path, modality="thermal").candidates


def test_real_thermal_frames_without_face_raise_no_face(client, shared_data):
    paths = [
        path
        for path in shared_data("thermal-16bit").iterdir()
        if path.suffix in (".png", ".tif", ".tiff")
    ]
    assert paths
    for path in paths:
        with assert_raises_reason(NoFaceError):
            client.identify("staff", path, modality="thermal")
