"""Rank-1 errors on CFP's development people, made small and compressed, for choosing weights."""

import argparse
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from benchmarks import accuracy, common, populations
from standoff_models.detection.people import InputImage
from standoff_models.errors import InputError
from standoff_models.evaluation.conditions import FACE_WIDTH, NOISE_SIGMA, center_face
from standoff_models.evaluation.trials import map_parallel
from standoff_models.simulation import turbulence
from standoff_models.training.data.video import apply_video_compression

FACE_WIDTHS = (16, 34)  # pixels


def simulate_small_probe(pipeline, seed, path):
    """Return the frames of a small, compressed probe of `path`, or None if it has no face."""
    rng = np.random.default_rng(seed)
    with suppress(InputError):
        person = pipeline.modalities[accuracy.FACE].locate_primary(InputImage(path.read_bytes()))
        scale = rng.uniform(*FACE_WIDTHS) / FACE_WIDTH
        irradiance = turbulence.rescale_image(center_face(person), scale)
        frame = turbulence.add_sensor_noise(irradiance, NOISE_SIGMA, rng)
        return [cv2.imencode(".png", apply_video_compression(rng, frame))[1].tobytes()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cfp", type=Path, help="with <person>/frontal/")
    parser.add_argument("packs", type=Path, nargs="*", help="to compare with the built-in pack")
    parser.add_argument("--probes", type=int, default=9, help="of each person")
    args = parser.parse_args()
    people = populations.read_cfp_photos(args.cfp, "calibration", "frontal")
    builtin_pipeline = common.create_pipeline()
    rows = [
        (subject, path)
        for subject, paths in enumerate(people)
        for path in paths[1 : 1 + args.probes]
    ]
    simulated = map_parallel(
        lambda index: simulate_small_probe(builtin_pipeline, index, rows[index][1]),
        range(len(rows)),
        "Simulating",
    )
    probes = [frames for frames in simulated if frames]
    mates = [subject for (subject, _), frames in zip(rows, simulated, strict=True) if frames]
    photos = [paths[0].read_bytes() for paths in people]
    common.print_header("Pack", "Probes", "Rank-1 errors, %")
    pipelines = {"built-in": builtin_pipeline}
    pipelines |= {str(pack): common.create_pipeline(pack) for pack in args.packs}
    for name, pipeline in pipelines.items():
        gallery = accuracy.enroll_gallery(pipeline, photos, range(len(people)))
        rank1_subjects = accuracy.identify_probes(pipeline, gallery, probes)[0, :, 0]
        common.print_row(name, len(probes), accuracy.to_percent(rank1_subjects != mates))


if __name__ == "__main__":
    main()
