"""The `evaluate` and `calibrate` commands, and the dataset layouts that they read."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from standoff_models.evaluation.datasets import read_paired_subjects
from standoff_models.modalities import Modality
from standoff_models.packs.registry import ModelRegistry
from tests.support import (
    FACES_DIRECTORY,
    MODELS_DIRECTORY,
    PHOTO_PATHS,
    SUBJECT_IDS,
    encode_image,
    load_photo,
)


def test_evaluate_writes_json_and_escapes_names_in_the_html_report(run_cli, tmp_path):
    names = {f"<b>{name}": name for name in SUBJECT_IDS[:10]}
    for label, name in names.items():
        (tmp_path / "people" / label).mkdir(parents=True)
        photos = (
            PHOTO_PATHS[name][:2]
            if name != SUBJECT_IDS[0]
            else [PHOTO_PATHS[name][0], PHOTO_PATHS[SUBJECT_IDS[1]][2]]
        )
        for index, path in enumerate(photos):
            (tmp_path / "people" / label / f"{index}.pgm").symlink_to(path)
    Path("groups.csv").write_text(
        "Our staff\n\nPerson;Site\n"
        + "\n".join(f"{label};<i>{index % 2}" for index, label in enumerate(names))
    )
    flags = (
        "--condition",
        "clean",
        "far",
        "--groups",
        "groups.csv",
        "--report",
        "report.html",
        "--json",
    )
    results = json.loads(run_cli("evaluate", "people", *flags)[1])["conditions"]
    assert results["clean"]["rank-1"]["value"] == 0.9
    assert results["clean"]["groups"]["site=<i>0"]["rank-1 errors"]["value"] == 0.2
    assert [result["simulated"] for result in results.values()] == [False, True]
    page = Path("report.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "<i>" not in page


def test_evaluate_prints_server_decisions_first(run_cli, tmp_path):
    for name in SUBJECT_IDS[:8]:
        (tmp_path / "people" / name).mkdir(parents=True)
        enrolled, probe = load_photo(name), load_photo(name, 1)
        if name == SUBJECT_IDS[0]:
            enrolled = np.hstack([enrolled, load_photo(SUBJECT_IDS[9])])
        elif name == SUBJECT_IDS[1]:
            probe = load_photo(SUBJECT_IDS[2], 2)
        elif name == SUBJECT_IDS[3]:
            probe = cv2.resize(probe, (22, 22), interpolation=cv2.INTER_AREA)
        for index, image in enumerate((enrolled, probe)):
            (tmp_path / "people" / name / f"{index}.png").write_bytes(encode_image(image))
    _, output, errors = run_cli("evaluate", "people")
    assert "SEVERAL_FACES: 1" in errors
    assert " ".join(output.split()).startswith(
        "clean: At a stated false-alarm rate of 0.1%, of 7 probes of enrolled people the server "
        "would match 5, miss 1 and wrongly name 1. Searched as strangers, 1 would match somebody."
    )
    result = json.loads(run_cli("evaluate", "people", "--json")[1])["conditions"]["clean"]
    assert result["decisions_by_size"]["64-99 px"]["missed"]["value"] == 0


def test_calibrate_replaces_the_shipped_calibration(run_cli, tmp_path):
    assert run_cli("calibrate", FACES_DIRECTORY, "--out", "site", "--source", "our doors")[0] == 0
    assert (
        ModelRegistry([tmp_path / "site"], MODELS_DIRECTORY).calibrations[Modality.FACE].source
        == "our doors"
    )


@pytest.mark.parametrize(
    ("modality", "files", "plane_count"),
    [
        ("thermal", ["visible/1/a.png", "thermal/1/b.png"], 1),
        ("thermal", ["visible/1.png", "thermal/1.tiff"], 1),
        (
            "polarimetric",
            ["visible/1/a.png", *(f"polarimetric/1/b_S{index}.tiff" for index in range(3))],
            3,
        ),
        (
            "thermal",
            [
                "sftl/rgb/test/images/1_1_2_1_9_116_3.png",
                "sftl/iron/test/images/1_1_2_1_9_116_1.png",
            ],
            1,
        ),
        (
            "polarimetric",
            [
                "Visible/IOD87_B/1_IOD87_B_VI_f01.png",
                *(f"Polarimetric/1_R1_B_{plane}_f01.png" for plane in ("S0", "S1", "S2", "DP")),
            ],
            3,
        ),
    ],
)
def test_read_paired_subjects_supports_each_layout(tmp_path, modality, files, plane_count):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    ((subject_id, samples),) = read_paired_subjects(tmp_path, Modality(modality)).items()
    assert subject_id == "1"
    assert [sample.paths for sample in samples.gallery] == [(tmp_path / files[0],)]
    assert [sample.paths for sample in samples.probes] == [
        tuple(tmp_path / file for file in files[1 : 1 + plane_count])
    ]
