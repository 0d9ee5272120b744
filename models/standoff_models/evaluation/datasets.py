"""Readers for the supported directory layouts of labeled photos."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.detection.alignment import (
    CHIP_LANDMARKS,
    estimate_similarity,
    transform_points,
)
from standoff_models.detection.people import InputImage
from standoff_models.errors import InputError
from standoff_models.imaging.directories import list_photos, list_photos_by_subject
from standoff_models.modalities import Modality
from standoff_models.thermal import Planes

_ARL_EYES = np.array([[65, 106], [140, 106]], np.float32)
_ARL_LANDMARKS = transform_points(
    CHIP_LANDMARKS, estimate_similarity(CHIP_LANDMARKS[:2], _ARL_EYES)
)


@dataclass(frozen=True)
class ImageSample:
    paths: tuple[Path, ...]  # one file, or the files of the Stokes planes S0, S1 and S2
    landmarks: Floats | None = None

    def load_image(self) -> InputImage:
        files = [path.read_bytes() for path in self.paths]
        return InputImage(Planes(files) if len(files) > 1 else files[0], landmarks=self.landmarks)


@dataclass
class SubjectSamples:
    gallery: list[ImageSample] = field(default_factory=list)
    probes: list[ImageSample] = field(default_factory=list)


def read_visible_subjects(directory: Path, enrolled_count: int) -> dict[str, SubjectSamples]:
    """Read `directory`/<subject>/<photos>. The first `enrolled_count` by name are the gallery."""
    subjects = {}
    for subject_id, paths in list_photos_by_subject(directory).items():
        samples = [ImageSample((path,)) for path in paths]
        subjects[subject_id] = SubjectSamples(samples[:enrolled_count], samples[enrolled_count:])
    return subjects


def _collect_stokes_samples(
    paths: Iterable[Path], modality: Modality, landmarks: Floats | None
) -> list[ImageSample]:
    """Return a sample for each S0 file: three planes if polarimetric, otherwise S0 alone."""
    samples = []
    for path in paths:
        if re.search(r"_S0(?=[_.])", path.name):
            names = (re.sub(r"_S0(?=[_.])", f"_S{plane}", path.name) for plane in range(3))
            planes = tuple(map(path.with_name, names))
            samples.append(
                ImageSample(planes if modality is Modality.POLARIMETRIC else planes[:1], landmarks)
            )
    return samples


def _group_by_subject(
    gallery: Iterable[ImageSample],
    probes: Iterable[ImageSample],
    get_subject_id: Callable[[Path], str],
) -> dict[str, SubjectSamples]:
    subjects: dict[str, SubjectSamples] = defaultdict(SubjectSamples)
    for sample in gallery:
        subjects[get_subject_id(sample.paths[0])].gallery.append(sample)
    for sample in probes:
        subjects[get_subject_id(sample.paths[0])].probes.append(sample)
    return dict(sorted(subjects.items()))


def is_paired_dataset(directory: Path) -> bool:
    """Return whether `directory` has one of the layouts that `read_paired_subjects` reads."""
    return any((directory / name).is_dir() for name in ("visible", "Visible", "sftl", "iron"))


def read_paired_subjects(directory: Path, modality: Modality) -> dict[str, SubjectSamples]:
    """Read visible gallery photos and infrared probes, in the plain, SF-TL54 or ARL layout."""

    def list_samples(name: str, landmarks: Floats | None = None) -> list[ImageSample]:
        return [ImageSample((path,), landmarks) for path in list_photos(directory / name)]

    def get_filename_prefix(path: Path) -> str:
        return path.name.split("_")[0]

    def get_directory_or_stem(path: Path) -> str:
        _, name, *remaining_parts = path.relative_to(directory).parts
        return name if remaining_parts else path.stem.removesuffix("_S0")

    names = {child.name for child in directory.iterdir()} if directory.is_dir() else set()
    if "sftl" in names:
        return read_paired_subjects(directory / "sftl", modality)
    if {"iron", "rgb"} <= names:
        return _group_by_subject(list_samples("rgb"), list_samples("iron"), get_filename_prefix)
    if {"Visible", "Polarimetric"} <= names:
        paths = list_photos(directory / "Polarimetric")
        probes = _collect_stokes_samples(paths, modality, _ARL_LANDMARKS)
        gallery = list_samples("Visible", _ARL_LANDMARKS)
        return _group_by_subject(gallery, probes, get_filename_prefix)
    if not {"visible", modality} <= names:
        raise InputError(
            f"{directory} must contain visible/ and {modality}/, or have the SF-TL54 or ARL layout"
        )
    if modality is Modality.POLARIMETRIC:
        probes = _collect_stokes_samples(list_photos(directory / modality), modality, None)
    else:
        probes = list_samples(modality)
    return _group_by_subject(list_samples("visible"), probes, get_directory_or_stem)


def read_subjects(
    directory: Path, modality: Modality, enrolled_count: int
) -> dict[str, SubjectSamples]:
    """Read the layout for `modality`, with at most `enrolled_count` gallery photos per subject."""
    if not modality.is_cross_spectral:
        return read_visible_subjects(directory, enrolled_count)
    return {
        subject_id: SubjectSamples(samples.gallery[:enrolled_count], samples.probes)
        for subject_id, samples in read_paired_subjects(directory, modality).items()
    }
