"""Fit the built-in pack's calibrations on varied populations and conditions."""

import argparse
import pickle
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import common, datasets, populations
from standoff_models.calibration import fitting
from standoff_models.calibration.populations import Population
from standoff_models.detection.people import Crop, InputImage
from standoff_models.errors import InputError
from standoff_models.evaluation.conditions import center_face, simulate_probe
from standoff_models.evaluation.non_mated import search_non_mated_probe
from standoff_models.evaluation.trials import map_parallel
from standoff_models.imaging.directories import list_photos, list_photos_by_subject
from standoff_models.imaging.images import encode_jpeg, read_image
from standoff_models.matching.galleries import InMemoryGallery
from standoff_models.modalities import Modality
from standoff_models.packs.manifest import add_to_pack
from standoff_models.packs.registry import BUILTIN_DIRECTORY
from standoff_models.simulation.defects import DEFECTS

FACE, THERMAL = Modality.FACE, Modality.THERMAL
STILLS, TRACKS = ("near", "far", "tilt-heavy"), ("track", "tilt-heavy-track")
# Subjects per FairFace group, and how many of them also give a turbulent still and a track.
GROUP_SIZES = 500, 210, 16
LFW_SIZES = 1000, 900, 480
DEFECTIVE_PEOPLE = 150


class CalibrationRecipe:
    def __init__(self, pack, reuse):
        self.pipeline, self._pack, self._reuse = common.create_pipeline(pack), pack, reuse
        self._faces = self.pipeline.modalities[FACE]

    def _load_or_compute(self, name, compute):
        path = datasets.CACHE_DIRECTORY / "calibration" / f"{name}.pickle"
        if not (self._reuse and path.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(compute()))
        return pickle.loads(path.read_bytes())

    def _encode_photo(self, source):
        with suppress(InputError):
            return self.pipeline.encode_enrollment_photo(FACE, InputImage(source))

    def encode_enrollment(self, name, sources):
        """Return, by subject index, the photos that pass the enrollment checks."""
        photos = self._load_or_compute(
            f"{name}-enrolled", lambda: map_parallel(self._encode_photo, sources(), name)
        )
        return {person: photo for person, photo in enumerate(photos) if photo}

    def _align_chips(self, source, condition):
        """Return a probe's chips. A simulated condition starts from the centered face."""
        chips = []
        with suppress(InputError):
            frames = [source]
            if condition != "clean":
                image = center_face(self._faces.locate_primary(InputImage(source)))
                frames = simulate_probe(image, condition, np.random.default_rng(zlib.crc32(source)))
            for frame in frames:
                with suppress(InputError):
                    chips.append(
                        self._faces.align_chip(self._faces.locate_primary(InputImage(frame)))
                    )
        return chips

    def search_population(self, name, photos, probes):
        """Search `photos` for each probe. `probes()` returns (subject, file, condition)."""

        def align_probes():
            return map_parallel(lambda row: (row[0], self._align_chips(*row[1:])), probes(), name)

        vectors = np.array([next(iter(photo.templates.values())) for photo in photos.values()])
        crops = [Crop.from_bytes(photo.crop) for photo in photos.values()]
        gallery = InMemoryGallery(vectors, np.array(list(photos)), crops)

        def search_probe(row):
            with suppress(InputError):
                probe = self.pipeline.fuse_frames(FACE, self._faces.encode_chips(row[1]))
                return search_non_mated_probe(self.pipeline, probe, str(row[0]), row[0], gallery)

        located = [
            row for row in self._load_or_compute(f"{name}-probes", align_probes) if row[0] in photos
        ]
        non_mated_probes = [
            result for result in map_parallel(search_probe, located, name) if result
        ]
        print(f"{name}: {len(photos)} people, {len(non_mated_probes)} probes", flush=True)
        return Population([str(person) for person in photos], vectors, non_mated_probes)

    def search_single_photos(self, name, paths, sizes, has_duplicates):
        """Build a population whose enrolled photos are also its probes.

        A non-mated pair needs no second photo of a subject.
        """
        people, stills, tracks = sizes
        photos = self.encode_enrollment(
            name, lambda: [path.read_bytes() for path in paths[:people]]
        )
        if has_duplicates:
            vectors = np.array([next(iter(photo.templates.values())) for photo in photos.values()])
            persons = np.array(list(photos))[populations.find_unique_rows(vectors)].tolist()
            photos = {person: photos[person] for person in persons}

        def probes():
            rows = [(person, "clean") for person in photos]
            for conditions, count in ((STILLS, stills), (TRACKS, tracks)):
                selected = enumerate(list(photos)[:count])
                rows += [
                    (person, conditions[index % len(conditions)]) for index, person in selected
                ]
            return [(person, paths[person].read_bytes(), condition) for person, condition in rows]

        return replace(
            self.search_population(name, photos, probes), may_have_duplicates=has_duplicates
        )

    def search_subjects(self, name, people):
        photos = self.encode_enrollment(name, lambda: [paths[0].read_bytes() for paths in people])
        rows = [(index, path) for index, paths in enumerate(people) for path in paths[1:4]]
        return self.search_population(
            name, photos, lambda: [(index, path.read_bytes(), "clean") for index, path in rows]
        )

    def search_with_defect(self, name, paths, clean_templates):
        """Build two populations with one shared defect: on all templates, and on only a few."""

        def sources():
            images = (read_image(path.read_bytes()) for path in paths)
            return [
                encode_jpeg(DEFECTS[name](item, np.random.default_rng(0)), 90) for item in images
            ]

        photos = self.encode_enrollment(name, sources)
        if len(photos) < DEFECTIVE_PEOPLE / 4:  # Enrollment rejects this defect.
            return []
        population = self.search_population(
            name,
            photos,
            lambda: [(index, source, "clean") for index, source in enumerate(sources())],
        )
        return [
            replace(population, defective=True, filler_templates=filler_templates)
            for filler_templates in (None, clean_templates)
        ]

    def search_thermal_probes(self, puj, gallery):
        rows = [
            (path.name.split("_")[0], path)
            for part in ("GalleryPristine", "ProbePristine")
            for path in list_photos(puj / part)
        ]

        def search_probe(row):
            with suppress(InputError):
                probe = self.pipeline.encode_probe(THERMAL, [InputImage(row[1].read_bytes())])
                return search_non_mated_probe(self.pipeline, probe, row[0], -1, gallery)

        return [result for result in map_parallel(search_probe, rows, "Thermal") if result]

    def fit_and_save(self, modality, fit_populations, source):
        centroids, basis = (
            self.pipeline.load_centroids(modality),
            self.pipeline.registry.get_calibration_basis(modality),
        )
        fitted = fitting.fit_calibration(fit_populations, centroids, basis, source)
        add_to_pack(self._pack, calibration={modality: fitted})


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    populations.add_flags(parser)
    parser.add_argument("puj", type=Path, help="the PUJ thermal faces")
    parser.add_argument(
        "--reuse", action="store_true", help="reuse the chips that the last run cached"
    )
    parser.add_argument("london", type=Path, help="the London Set, one directory per subject")
    parser.add_argument(
        "--out", type=Path, default=BUILTIN_DIRECTORY, help="the pack; default: the built-in one"
    )
    args = parser.parse_args(arguments)
    recipe = CalibrationRecipe(args.out, args.reuse)
    lfw = [
        path[0]
        for path in list_photos_by_subject(datasets.split_lfw(args.lfw) / "calibration").values()
    ]
    unmodified = [recipe.search_single_photos("LFW", lfw, LFW_SIZES, has_duplicates=False)]
    for name, paths in populations.read_fairface_groups(args.fairface, "calibration").items():
        unmodified.append(
            recipe.search_single_photos(name, paths, GROUP_SIZES, has_duplicates=True)
        )
    for pose in populations.POSES:
        unmodified.append(
            recipe.search_subjects(pose, populations.read_cfp_photos(args.cfp, "calibration", pose))
        )
    # Studio photos have higher non-mated scores than any of the web datasets.
    unmodified.append(
        recipe.search_subjects("London", list(list_photos_by_subject(args.london).values()))
    )
    clean_templates = unmodified[0].templates[DEFECTIVE_PEOPLE:]
    defective = [
        population
        for name in DEFECTS
        for population in recipe.search_with_defect(name, lfw[:DEFECTIVE_PEOPLE], clean_templates)
    ]
    recipe.fit_and_save(
        FACE,
        unmodified + defective,
        "FairFace, CFP, LFW and London, with simulated air and defects",
    )

    non_mated_gallery = InMemoryGallery(
        clean_templates, np.arange(len(clean_templates)), [None] * len(clean_templates)
    )
    non_mated_probes = recipe.search_thermal_probes(args.puj, non_mated_gallery)
    thermal_populations = [
        replace(population, probes=non_mated_probes, may_have_duplicates=False)
        for population in unmodified
    ]
    recipe.fit_and_save(
        THERMAL, thermal_populations, "PUJ thermal against FairFace, CFP, LFW and London"
    )


if __name__ == "__main__":
    main()
