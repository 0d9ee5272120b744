"""Error rates of the enrollment checks: distortion, spectrum, several people and misfiling."""

import argparse
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from benchmarks import common, datasets, populations
from benchmarks.common import print_header, print_row
from benchmarks.false_alarms import add_fence, add_fisheye, add_glare
from standoff_models.arrays import to_pixels
from standoff_models.detection.people import InputImage
from standoff_models.errors import InputError
from standoff_models.imaging.directories import list_photos, list_photos_by_subject
from standoff_models.imaging.images import read_image
from standoff_models.matching.conflicts import ConflictChecker, PhotoTemplate
from standoff_models.matching.galleries import InMemoryGallery
from standoff_models.matching.searches import DEFAULT_FPIR, MatchDecision, SearchParameters
from standoff_models.modalities import Modality
from standoff_models.simulation.defects import DEFECTS

FACE, THERMAL = Modality.FACE, Modality.THERMAL
_PROBES_PER_REFERENCE = 10
_Y, _X = np.indices((180, 180), np.float32)


def _remap_image(image, x, y):
    return cv2.remap(
        image, np.float32(x), np.float32(y), cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT
    )


def add_ribbed_glass(image):
    return _remap_image(image, _X + 0.5 * (_X % 22 - 11), _Y)


def add_torn_frame(image):
    return _remap_image(image, _X + 9 * np.sign(_Y - 96), _Y)


def add_convex_mirror(image):
    """Compress the image towards the top and the bottom, as a cylindrical mirror does."""
    return _remap_image(image, _X, 95 + 32 * np.sinh((_Y - 95) / 48))


def add_leaf_shadows(image):
    pattern = np.sin(_X / 9 + 2 * np.sin(_Y / 13)) * np.sin(_Y / 8 + 2 * np.cos(_X / 17))
    return to_pixels(image * np.where(pattern > 0.1, 0.6, 1.1)[..., None])


DISTORTIONS = {
    "None": lambda image: image,
    "Fisheye": add_fisheye,
    "Side light": lambda image: DEFECTS["side-lit"](image, np.random.default_rng(1)),
    "Glare": add_glare,
    "Fence": add_fence,
    # The classifier's training data has none of the following.
    "Ribbed glass": add_ribbed_glass,
    "Torn frame": add_torn_frame,
    "Convex mirror": add_convex_mirror,
    "Leaf shadows": add_leaf_shadows,
}


def encode_photo(pipeline, modality, path):
    """Return the `PhotoTemplate` of the photo at `path`, or the reason why it is refused."""
    try:
        photo = pipeline.encode_enrollment_photo(modality, InputImage(path.read_bytes()))
    except InputError as error:
        return error.reason
    return PhotoTemplate.from_quality(next(iter(photo.templates.values())), photo.quality)


def report_distortions(pipeline, people):
    """Verify non-mated pairs that share a distortion, with no camera name."""
    print_header("Both photos", "References flagged", "Pairs accepted", "Without the check")
    parameters = SearchParameters(1, 0.01)
    for name, distort in DISTORTIONS.items():
        references, probes = [], []
        for paths in people:
            reference, probe = (InputImage(distort(read_image(p.read_bytes()))) for p in paths[:2])
            with suppress(InputError):
                pair = (
                    pipeline.encode_reference(FACE, reference),
                    pipeline.encode_probe(FACE, [probe]),
                )
                references.append(pair[0])
                probes.append(pair[1])
        acceptance_rates = []
        for index, reference in enumerate(references):
            others = (probes[index + 1 :] + probes[:index])[:_PROBES_PER_REFERENCE]
            unchecked = InMemoryGallery(reference.vectors, reference.subjects, reference.crops)
            results = pipeline.identify(others, {FACE: unchecked}, parameters)
            acceptance_rates.append(np.mean([r.decision is MatchDecision.MATCH for r in results]))
        is_flagged = np.array([reference.is_distorted for reference in references])
        rates = (is_flagged, acceptance_rates * ~is_flagged, acceptance_rates)
        print_row(name, *(100 * float(np.mean(values)) for values in rates))


def report_refusals(pipeline, photo_sets):
    """Print how often each set of (modality, paths) is refused by the two classifiers."""
    print_header("Photos", "Sent as", "Count", "DISTORTED", "WRONG_MODALITY", "Enrolled")
    for name, modality, paths in photo_sets:
        results = [encode_photo(pipeline, modality, path) for path in paths]
        outcomes = [result if isinstance(result, str) else "" for result in results]
        reasons = ("DISTORTED", "WRONG_MODALITY", "")
        print_row(
            name, modality, len(paths), *(100 * outcomes.count(r) / len(paths) for r in reasons)
        )


def report_conflicts(pipeline, name, modality, people):
    """Load each person's first photo in turn, then check the second ones against the gallery."""
    encoded = ([encode_photo(pipeline, modality, path) for path in paths[:2]] for paths in people)
    pairs = [pair for pair in encoded if not any(isinstance(photo, str) for photo in pair)]
    vectors = np.array([first.vector for first, _ in pairs])
    search_modality, no_templates = modality.search_modalities[0], np.empty((0, 0))

    def create_checker(count):
        return ConflictChecker(
            pipeline.registry.get_search_space(search_modality),
            pipeline.get_estimator(search_modality),
            InMemoryGallery(vectors[:count], np.arange(count), []),
            DEFAULT_FPIR,
        )

    def is_misfiled(checker, photo):
        return checker.find_conflicts([photo], no_templates)[0].is_misfiled

    empty, full = create_checker(0), create_checker(len(pairs))
    non_mated_pairs = [(pairs[i][0], pairs[i - 1][1]) for i in range(len(pairs))]
    outcomes = (
        [is_misfiled(full, second) for _, second in pairs],
        [is_misfiled(create_checker(index), first) for index, (first, _) in enumerate(pairs)],
        [len(empty.group_by_person(pair)) > 1 for pair in non_mated_pairs],
        [len(empty.group_by_person(pair)) > 1 for pair in pairs],
    )
    print_row(name, len(pairs), *(100 * float(np.mean(values)) for values in outcomes))


def main(args):
    pipeline = common.create_pipeline(*args.pack)
    lfw = [*list_photos_by_subject(datasets.split_lfw(args.lfw) / "test").values()][: args.count]
    frontal, profile = (populations.read_cfp_photos(args.cfp, "test", p) for p in populations.POSES)
    puj = {}
    for path in list_photos(args.puj / "GalleryPristine"):
        puj.setdefault(path.name.split("_")[0], []).append(path)
    if "distortions" in args.tables:
        report_distortions(pipeline, lfw)
    if "refusals" in args.tables:
        groups = populations.read_fairface_groups(args.fairface, "test")
        thermal_paths = list_photos(args.puj / "ProbePristine")[: args.count]
        lfw_paths, color_paths = ([paths[0] for paths in group] for group in (lfw, frontal))
        report_refusals(
            pipeline,
            [
                *((name, FACE, paths[: args.count]) for name, paths in groups.items()),
                *(("LFW (grey)", modality, lfw_paths) for modality in (FACE, THERMAL)),
                *(("CFP (colour)", modality, color_paths) for modality in (FACE, THERMAL)),
                *(("PUJ (thermal)", modality, thermal_paths) for modality in (THERMAL, FACE)),
            ],
        )
    if "conflicts" in args.tables:
        print_header(
            "Set", "People", "MISFILED: repeats", "others", "SEVERAL_PEOPLE: two people", "one"
        )
        report_conflicts(pipeline, "LFW", FACE, lfw)
        poses = [(first[0], second[0]) for first, second in zip(frontal, profile, strict=True)]
        report_conflicts(pipeline, "CFP frontal and profile", FACE, poses)
        report_conflicts(pipeline, "PUJ", THERMAL, puj.values())


if __name__ == "__main__":
    tables = ("distortions", "refusals", "conflicts")
    parser = argparse.ArgumentParser(description=__doc__)
    populations.add_flags(parser)
    parser.add_argument("puj", type=Path, help="with GalleryPristine/ and ProbePristine/")
    parser.add_argument("--count", type=int, default=150, help="photos or people in each row")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--pack", type=Path, action="append", default=[])
    main(parser.parse_args())
