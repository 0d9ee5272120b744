"""Thermal decisions without a calibration, on the real PUJ faces."""

import json

import numpy as np
import pytest

from benchmarks.thermal_enrollment import group_by_subject
from standoff_models.imaging.directories import list_photos
from tests.support import PHOTO_PATHS, SUBJECT_IDS


@pytest.fixture(scope="module")
def puj_photos(shared_data):
    """Return each subject's enrollment photos, and each subject's probes."""
    directory = shared_data("puj-thermal")
    return [group_by_subject(directory / part) for part in ("GalleryPristine", "ProbePristine")]


def test_thermal_gallery_decides_from_its_tenth_subject(client, gallery, puj_photos, shared_data):
    enrolled, probes = puj_photos
    first_id, second_id, *_ = enrolled
    for count, (subject_id, paths) in enumerate(enrolled.items(), 1):
        client.enroll(gallery, subject_id, paths[:2], modality="thermal")
        if count in (9, 10):
            result = client.identify(gallery, probes[first_id][0], modality="thermal")
            assert result.rate_basis == ("gallery" if count == 10 else "")

    def identify_thermal(paths, fpir):
        results = client.identify_many(gallery, paths, modality="thermal", fpir=fpir)
        return np.array([result.match and result.match.subject_id for result in results])

    assert (
        np.mean(identify_thermal([probes[name][0] for name in enrolled], 0.001) == [*enrolled])
        >= 0.9
    )
    assert not any(
        identify_thermal(list_photos(shared_data("puj-thermal") / "ProbeNPristine")[::4], 0.01)
    )
    mated, non_mated = (
        client.verify(probes[first_id][0], gallery=gallery, subject_id=claim, modality="thermal")
        for claim in (first_id, second_id)
    )
    assert (mated.decision, non_mated.decision, mated.rate_basis) == ("match", "unknown", "gallery")


def test_evaluate_measures_the_fusion_of_thermal_and_visible_photos(run_cli, puj_photos, tmp_path):
    """The visible photos are of other people, so only the thermal space can give a match."""
    for name, thermal_paths in zip(SUBJECT_IDS[:12], puj_photos[0].values(), strict=False):
        for spectrum, paths in (("visible", PHOTO_PATHS[name][:1]), ("thermal", thermal_paths[:3])):
            (directory := tmp_path / "pairs" / spectrum / name).mkdir(parents=True)
            for path in paths:
                (directory / path.name).symlink_to(path)
    flags = ("--modality", "thermal", "--thermal-enrolled", 2, "--fpir", 0.05, "--json")
    result = json.loads(run_cli("evaluate", "pairs", *flags)[1])["conditions"]["clean"]
    assert result["probes"] == 12
    assert result["decisions"]["matched"]["value"] > 0.7
    assert "requires --modality thermal" in run_cli("evaluate", "pairs", "--thermal-enrolled", 1)[2]
