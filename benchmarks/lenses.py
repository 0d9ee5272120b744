"""Verify's error rates when the probe and the reference share a simulated distortion.

Every reference is compared with every probe, so it runs the pipeline in process.
"""

import argparse
from contextlib import suppress

import cv2
import numpy as np

from benchmarks import common, datasets, false_alarms
from benchmarks.common import print_header, print_row
from standoff_models.calibration.cameras import CameraMeans, CameraObservation
from standoff_models.detection.people import InputImage
from standoff_models.errors import InputError
from standoff_models.imaging.directories import list_photos_by_subject
from standoff_models.matching.searches import SearchParameters
from standoff_models.modalities import Modality
from standoff_models.simulation.defects import DEFECTS

FACE, PARAMETERS = Modality.FACE, SearchParameters(1, 0.01)
SUBJECT_COUNT, CAMERA_FACE_COUNT = 60, 30


def create_warp(map_coordinates):
    """Return a distortion that samples at `map_coordinates(x, y)`, relative to the center."""

    def warp_image(image):
        y, x = np.indices(image.shape[:2], np.float32) - 90
        x, y = map_coordinates(x, y)
        return cv2.remap(image, x + 90, y + 90, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)

    return warp_image


DISTORTIONS = {
    "None": lambda image: image,
    "Fisheye": false_alarms.add_fisheye,
    "Side light": lambda image: DEFECTS["side-lit"](image, np.random.default_rng(1)),
    "Glare": false_alarms.add_glare,
    "Fence": false_alarms.add_fence,
    "Pincushion": create_warp(lambda x, y: np.stack([x, y]) * (1.4 - np.hypot(x, y) / 180)),
    "Rippled glass": create_warp(lambda x, y: (x + 5 * np.sin(y / 10), y + 5 * np.sin(x / 10))),
    "Keystone": create_warp(lambda x, y: (x / (1 - y / 130), y / (1 - y / 260))),
}


def encode_photos(encode, distort, paths):
    """Return `encode` of each distorted photo by index, omitting those that it rejects."""
    encoded = {}
    for index, photo in enumerate(false_alarms.transform_photos(distort, paths)):
        with suppress(InputError):
            encoded[index] = encode(InputImage(photo))
    return encoded


def measure_accept_rates(pipeline, references, probes, camera_mean):
    """Return the percentages of non-mated and of mated pairs that match."""
    accepted, means = ([], []), [camera_mean] * len(probes)
    for subject, reference in references.items():
        results = pipeline.identify(
            [*probes.values()], {FACE: reference}, PARAMETERS, camera_means=means
        )
        for index, result in zip(probes, results, strict=True):
            accepted[index == subject].append(result.match is not None)
    return map(false_alarms.to_percent, accepted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", help="the directory of LFW's people")
    parser.add_argument("--people", choices=("test", "development"), default="test")
    args = parser.parse_args()
    pipeline = common.create_pipeline()
    people = [*list_photos_by_subject(datasets.split_lfw(args.lfw) / args.people).values()]
    subjects, passersby = people[:SUBJECT_COUNT], people[SUBJECT_COUNT:][:CAMERA_FACE_COUNT]
    print_header(
        "Distortion", "References seen as distorted", "No camera: FMR", "TAR", "Camera: FMR", "TAR"
    )
    for name, distort in DISTORTIONS.items():
        references = encode_photos(
            lambda image: pipeline.encode_reference(FACE, image),
            distort,
            [paths[0] for paths in subjects],
        )
        probes, camera_faces = (
            encode_photos(
                lambda image: pipeline.encode_probe(FACE, [image]),
                distort,
                [paths[1] for paths in group],
            )
            for group in (subjects, passersby)
        )
        cameras = CameraMeans()
        cameras.add_observations(
            [CameraObservation(name, probe.template, None) for probe in camera_faces.values()]
        )
        print_row(
            name,
            false_alarms.to_percent([item.is_distorted for item in references.values()]),
            *measure_accept_rates(pipeline, references, probes, None),
            *measure_accept_rates(pipeline, references, probes, *cameras.get_means([name])),
        )


if __name__ == "__main__":
    main()
