"""FPIR and match rates through the server, on subjects held out from every calibration."""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import cv2
import numpy as np

from benchmarks import common, datasets, populations
from benchmarks.common import print_header, print_row
from standoff import InvalidArgumentError, StandoffError, TrackFrame
from standoff_models.arrays import to_pixels
from standoff_models.imaging.directories import list_photos_by_subject
from standoff_models.imaging.images import encode_jpeg, read_image
from standoff_models.simulation.defects import DEFECTS

TARGET_FPIR, STRICT_FPIR = 0.01, 0.001
FOLDS = 8  # The largest gallery holds all folds but one, which gives the non-mated probes.
CLEAN_COUNT, DEFECTIVE_COUNT = 150, 5


def add_fence(image):
    y, x = np.indices(image.shape[:2])
    return np.where((((x + y) % 30 < 2) | ((x - y) % 30 < 2))[..., None], np.uint8(70), image)


def add_glare(image):
    y, x = np.indices(image.shape[:2])
    return to_pixels(image + 230 * np.exp(-((x - 108) ** 2 + (y - 72) ** 2) / 900)[..., None])


def add_fisheye(image):
    y, x = np.indices(image.shape[:2], np.float32) - 90
    zoom = 0.62 + 0.5 * np.hypot(x, y) / 90
    return cv2.remap(
        image, 90 + x * zoom, 90 + y * zoom, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT
    )


def embed_in_4k(image):
    """Paste the face, 34 px wide, at a random position in a 4K frame of smooth clutter."""
    rng = np.random.default_rng(int(image.sum()))
    frame = cv2.resize(rng.integers(40, 200, (27, 48, 3), np.uint8), (3840, 2160))
    top, left = rng.integers(2160 - 64), rng.integers(3840 - 64)
    frame[top : top + 64, left : left + 64] = cv2.resize(
        image, (64, 64), None, 0, 0, cv2.INTER_AREA
    )
    return frame


SHARED_DEFECTS = {
    "12% brightness": lambda image: to_pixels(image * 0.12),
    "Upside down": lambda image: cv2.rotate(image, cv2.ROTATE_180),
    "Squeezed to half width": lambda image: cv2.resize(
        image, (90, 180), None, 0, 0, cv2.INTER_AREA
    ),
    "Drawn sunglasses": lambda image: DEFECTS["sunglasses"](image, np.random.default_rng(1)),
    # Held out from every calibration.
    "A wire fence (new)": add_fence,
    "Glare (new)": add_glare,
    "A fisheye lens (new)": add_fisheye,
}
DIFFICULT_PROBES = {
    "12% brightness": SHARED_DEFECTS["12% brightness"],
    "Sideways": lambda image: cv2.rotate(image, cv2.ROTATE_90_CLOCKWISE),
    "Upside down": SHARED_DEFECTS["Upside down"],
    "34 px in a 4K frame": embed_in_4k,
}


def map_threaded(function, items):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, items))


def transform_photos(transform, paths):
    return map_threaded(
        lambda path: encode_jpeg(transform(read_image(path.read_bytes())), 90), paths
    )


def to_percent(flags):
    return 100 * float(np.mean(flags))


class GalleryTester:
    def __init__(self, client):
        self.client, self._numbers = client, itertools.count()

    def _create_gallery(self):
        return self.client.create_gallery(str(next(self._numbers)), default_fpir=TARGET_FPIR).name

    def enroll_gallery(self, photos):
        """Enroll `photos` in a new gallery. Return it, the accepted indices and their templates."""
        gallery = self._create_gallery()

        def enroll_photo(index):
            with suppress(InvalidArgumentError):
                self.client.enroll(gallery, str(index), photos[index], insist=True)

        map_threaded(enroll_photo, range(len(photos)))
        names, vectors = self.client.export_templates(gallery)
        people = np.array(names, int)
        return gallery, np.sort(people), vectors[np.argsort(people)]

    def import_gallery(self, vectors):
        """Import `vectors` into a new gallery, so that no photo is encoded twice."""
        gallery = self._create_gallery()
        self.client.import_templates(
            gallery, [str(index) for index in range(len(vectors))], vectors
        )
        return gallery

    def search_probabilities(self, gallery, probes):
        """Return each search's false-match probability, or 1 if it is not a match."""
        return [
            1
            if isinstance(result, StandoffError) or not result.match
            else result.match.false_match_probability
            for result in self.client.identify_many(gallery, probes, top_k=1)
        ]

    def verify_probability(self, probe, gallery, subject):
        with suppress(InvalidArgumentError):
            result = self.client.verify(
                probe, gallery=gallery, subject_id=str(subject), fmr=TARGET_FPIR
            )
            return result.false_match_probability if result.is_match else 1
        return 1

    def search_non_mated(self, vectors, probes, size):
        """Search each subject's probes against `size` other subjects.

        A `size` of 1 uses Verify, and None uses the largest possible gallery.
        """
        rng, people = np.random.default_rng(0), np.arange(len(vectors))
        if size == 1:
            gallery = self.import_gallery(vectors)
            pairs = [
                (probe, gallery, rng.choice(np.delete(people, index)))
                for index in people
                for probe in probes[index]
            ]
            return np.array(map_threaded(lambda pair: self.verify_probability(*pair), pairs))
        results = []
        for fold in np.array_split(rng.permutation(people), FOLDS * (4 if size == 10 else 1)):
            others = rng.permutation(np.setdiff1d(people, fold))[:size]
            fold_probes = [probe for index in fold for probe in probes[index]]
            results += self.search_probabilities(self.import_gallery(vectors[others]), fold_probes)
        return np.array(results)

    def search_mated(self, gallery, people, probes):
        results = self.client.identify_many(gallery, [probes[index] for index in people], top_k=1)
        return [
            result.match
            if getattr(result, "match", None) and result.match.subject_id == str(index)
            else None
            for index, result in zip(people, results, strict=True)
        ]


def report_fairface(tester, args, undetected_odds):
    """Report FPIR per FairFace group.

    `undetected_odds` is the number of mated pairs that match below the duplicate cosine, for each
    pair above it.
    """
    print_header(
        "FairFace", "Refused", "Searches", "Verify", 10, 150, "Most", "Enrolled", "Repeats"
    )
    groups = populations.read_fairface_groups(args.fairface, "test")
    groups = {name: paths[: args.people] for name, paths in groups.items()}
    minor_groups = (populations.CHILDREN, populations.TEENAGERS)
    adults, table = [], []

    def report_group(name, refused, vectors, paths):
        partners = (vectors @ vectors.T >= populations.DUPLICATE_COSINE).sum(axis=1) - 1
        unique_rows = populations.find_unique_rows(vectors)
        probes = [[paths[index]] for index in unique_rows]
        results = (
            tester.search_non_mated(vectors[unique_rows], probes, size)
            for size in (1, 10, 150, None)
        )
        table.append([to_percent(probabilities <= TARGET_FPIR) for probabilities in results])
        share = 1 - 1 / FOLDS
        duplicate_rate = (
            "" if name in minor_groups else to_percent(partners == 1) * undetected_odds * share
        )
        print_row(
            name,
            refused,
            len(unique_rows),
            *table[-1],
            int(share * len(unique_rows)),
            duplicate_rate,
        )

    for name, paths in groups.items():
        _, people, vectors = tester.enroll_gallery(paths)
        report_group(
            name, 100 - 100 * len(people) / len(paths), vectors, [paths[index] for index in people]
        )
        if name not in minor_groups:
            adults += zip(vectors, (paths[index] for index in people), strict=True)
    mixed = [
        adults[index] for index in np.random.default_rng(0).permutation(len(adults))[: args.people]
    ]
    report_group(
        "mixed adults", "", np.array([vector for vector, _ in mixed]), [p for _, p in mixed]
    )
    print_row("Mean", "", "", *(f"{mean:.2f}" for mean in np.mean(table, axis=0)), "", "")


def report_labelled(tester, args, lfw):
    print_header(
        "At a stated 1% and 0.1%", "Searches", "Verify", 10, 150, "Most", "Enrolled", "Matched"
    )
    sets = {"LFW": [*lfw["test"], *lfw["distractors"]]}
    sets |= {
        f"CFP {pose}": populations.read_cfp_photos(args.cfp, "test", pose)
        for pose in populations.POSES
    }
    for name, photos in sets.items():
        gallery, people, vectors = tester.enroll_gallery([paths[0] for paths in photos])
        probes = [photos[index][1:] or photos[index] for index in people]
        sizes = [size for size in (1, 10, 150, None) if (size or 0) < len(people)]
        results = {size: tester.search_non_mated(vectors, probes, size) for size in sizes}
        cells = {
            size: f"{to_percent(probabilities <= TARGET_FPIR):.1f}, "
            f"{to_percent(probabilities <= STRICT_FPIR):.2f}"
            for size, probabilities in results.items()
        }
        matched = [
            match is not None
            for index in range(1, len(photos[0]))
            for match in tester.search_mated(
                gallery,
                [person for person in people if index < len(photos[person])],
                {person: paths[index] for person, paths in enumerate(photos) if index < len(paths)},
            )
        ]
        largest_size = int((1 - 1 / FOLDS) * len(people))
        ordered_cells = (cells.get(size, "") for size in (1, 10, 150, None))
        print_row(name, len(results[1]), *ordered_cells, largest_size, to_percent(matched))


def report_defects(tester, args, lfw):
    print_header("The same defect on both sides", "Refused", "On every photo", "On five")
    enrolled = [paths[0] for paths in lfw["test"][:CLEAN_COUNT]]
    non_mated_paths = [paths[0] for paths in lfw["distractors"][: args.people]]
    clean_templates = tester.enroll_gallery(enrolled)[2]
    for name, defect in SHARED_DEFECTS.items():
        gallery, people, defective_templates = tester.enroll_gallery(
            transform_photos(defect, enrolled)
        )
        rejected_percent = 100 - 100 * len(people) / len(enrolled)
        if len(people) < DEFECTIVE_COUNT:
            print_row(name, rejected_percent, "", "")
            continue
        probes, mixed_probabilities = transform_photos(defect, non_mated_paths), []
        for index, part in enumerate(
            np.array_split(np.arange(len(probes)), len(defective_templates) // DEFECTIVE_COUNT)
        ):
            defective_subset = defective_templates[
                index * DEFECTIVE_COUNT : (index + 1) * DEFECTIVE_COUNT
            ]
            mixed = tester.import_gallery(
                np.concatenate([defective_subset, clean_templates[DEFECTIVE_COUNT:]])
            )
            mixed_probabilities += tester.search_probabilities(
                mixed, [probes[index] for index in part]
            )
        rates = (
            to_percent(np.array(results) <= TARGET_FPIR)
            for results in (tester.search_probabilities(gallery, probes), mixed_probabilities)
        )
        print_row(name, rejected_percent, *rates)


def report_conditions(tester, args, lfw):
    """Report match rates and FPIR per condition. Return `report_fairface`'s `undetected_odds`."""
    print_header("LFW", "Matched among 500", "Strangers matched", "Verified", "Strangers verified")
    gallery, people, vectors = tester.enroll_gallery([paths[0] for paths in lfw["test"]])
    others = tester.import_gallery(
        tester.enroll_gallery([paths[0] for paths in lfw["distractors"][:500]])[2]
    )
    paths, odds = [photos[1] for photos in lfw["test"]], 0
    for condition in datasets.CONDITIONS if "conditions" in args.only else ["clean"]:
        probes = datasets.simulate_condition(paths, condition)
        matches = tester.search_mated(gallery, people, probes)
        if condition == "clean":
            scores = np.array([match.score for match in matches if match])
            odds = (scores < populations.DUPLICATE_COSINE).sum() / (
                scores >= populations.DUPLICATE_COSINE
            ).sum()
        selected = people[:: 3 if condition.endswith("track") else 1]
        mated = map_threaded(
            lambda index, probes=probes: tester.verify_probability(probes[index], gallery, index),
            selected,
        )
        non_mated = tester.search_non_mated(
            vectors[: len(selected)], [[probes[index]] for index in people], 1
        )
        print_row(
            condition,
            100 * sum(match is not None for match in matches) / len(paths),
            to_percent(np.array(tester.search_probabilities(others, probes)) <= TARGET_FPIR),
            to_percent(np.array(mated) <= TARGET_FPIR),
            to_percent(non_mated <= TARGET_FPIR),
        )
    print_header("Awkward probes", "Matched among 500")
    for name, transform in DIFFICULT_PROBES.items() if "conditions" in args.only else ():
        selected = people[:: 10 if transform is embed_in_4k else 3]
        probes = dict(
            zip(
                selected,
                transform_photos(transform, [paths[index] for index in selected]),
                strict=True,
            )
        )
        print_row(
            name,
            to_percent(
                [match is not None for match in tester.search_mated(gallery, selected, probes)]
            ),
        )
    return odds


def report_tracks(tester, args, lfw):
    """Stream an enrolled subject's far frames, then a non-mated subject's under the same id."""
    tracks = datasets.simulate_condition([photos[1] for photos in lfw["test"]], "track")
    gallery, people, _ = tester.enroll_gallery([paths[0] for paths in lfw["test"][: args.tracks]])

    def stream_track(index):
        mated, non_mated = tracks[index], tracks[-1 - index]
        frames = (TrackFrame("gate", "1", frame) for frame in [*mated, *non_mated])
        results = [update.result for update in tester.client.identify_stream(gallery, frames)]
        counts = [result.frames for result in results[: len(mated)] if result]
        inherited = sum(bool(result and result.match) for result in results[len(mated) :])
        return counts[-1] < len(mated) / 2, inherited, bool(results[-1] and results[-1].match)

    def is_rejected(frames):
        try:
            tester.client.identify(gallery, frames)
        except InvalidArgumentError as error:
            return error.reason == "SEVERAL_PEOPLE"
        return False

    split, inherited, still_matched = np.array(map_threaded(stream_track, people)).T
    print_header(
        "Far tracks", "Split", "Refused", "Stranger inherits over 2 frames", "Still at the 8th"
    )
    mated = map_threaded(is_rejected, [tracks[index] for index in people])
    print_row(
        len(people),
        to_percent(split),
        to_percent(mated),
        to_percent(inherited > 2),
        to_percent(still_matched),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    populations.add_flags(parser)
    reports = {"labelled": report_labelled, "defects": report_defects, "tracks": report_tracks}
    tables = ["conditions", "fairface", *reports]
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    parser.add_argument("--people", type=int, default=500, help="maximum subjects per population")
    parser.add_argument("--tracks", type=int, default=200)
    args = parser.parse_args()
    root = datasets.split_lfw(args.lfw)
    lfw = {
        part: list(list_photos_by_subject(root / part).values()) for part in ("test", "distractors")
    }
    with common.start_server() as (_, client):
        tester = GalleryTester(client)
        if {"conditions", "fairface"} & set(args.only):
            odds = report_conditions(tester, args, lfw)
        if "fairface" in args.only:
            report_fairface(tester, args, odds)
        for name, report in reports.items():
            if name in args.only:
                report(tester, args, lfw)


if __name__ == "__main__":
    main()
