"""Runs labeled photos through the pipeline that the server uses."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from rich.console import Console
from rich.progress import track

from standoff_models.arrays import Floats
from standoff_models.detection.people import Crop, InputImage
from standoff_models.encoding.photos import EnrollmentPhoto
from standoff_models.encoding.probes import Probe
from standoff_models.errors import FaceNotFoundError, InputError, UnusableImageError
from standoff_models.evaluation.conditions import simulate_probe
from standoff_models.evaluation.datasets import ImageSample, SubjectSamples
from standoff_models.evaluation.metrics import NO_FACE_SCORE, ScoreMatrix
from standoff_models.imaging.images import read_image
from standoff_models.matching.galleries import InMemoryGallery, LeaveOneOutGallery
from standoff_models.matching.ranking import RESCORED_COUNT
from standoff_models.matching.searches import RerankRule, SearchParameters
from standoff_models.modalities import Modality
from standoff_models.pipeline import Pipeline
from standoff_models.runtime.devices import get_core_count

# One pool for the process, because each new thread must open its own inference sessions.
_EXECUTOR = ThreadPoolExecutor(get_core_count())


def map_parallel[In, Out](
    function: Callable[[In], Out], items: Sequence[In], label: str
) -> list[Out]:
    """Map `function` over `items` on all cores, with a progress bar if stderr is a terminal."""
    console = Console(stderr=True)
    results, quiet = _EXECUTOR.map(function, items), not console.is_terminal
    return list(track(results, label, len(items), console=console, transient=True, disable=quiet))


def skip_if_no_face[Out](function: Callable[[], Out], sample: ImageSample) -> Out | None:
    """Call `function`, returning None if `sample` has no usable face.

    Any other InputError is raised again with the sample's path.
    """
    try:
        return function()
    except FaceNotFoundError, UnusableImageError:
        return None
    except InputError as error:
        raise InputError(f"{sample.paths[0]}: {error}") from None


def simulate_frames(sample: ImageSample, condition: str, draw: int = 0) -> list[InputImage]:
    """Return the frames of `sample` under `condition`, seeded by its content and by `draw`."""
    if condition == "clean":
        return [sample.load_image()]
    data = sample.paths[0].read_bytes()
    rng = np.random.default_rng(zlib.crc32(data + condition.encode()) + draw)
    return [InputImage(frame) for frame in simulate_probe(read_image(data), condition, rng)]


@dataclass(frozen=True)
class ProbeAttempt:
    subject_id: str
    sample: ImageSample
    probe: Probe | None  # None for a failure to acquire


class Trial:
    """An in-memory gallery of the subjects who have a photo that the server would enroll."""

    def __init__(
        self, pipeline: Pipeline, modality: Modality, subjects: Mapping[str, SubjectSamples]
    ) -> None:
        self.pipeline, self.modality = pipeline, modality
        space = pipeline.registry.get_search_space(modality)

        def encode_sample(sample: ImageSample) -> EnrollmentPhoto | InputError:
            try:
                image = sample.load_image()
                return pipeline.encode_enrollment_photo(modality.gallery_modality, image)
            except InputError as error:
                return error.strip_traceback()

        labeled_samples = [
            (subject_id, sample)
            for subject_id, samples in subjects.items()
            for sample in samples.gallery
        ]
        photos = map_parallel(encode_sample, [sample for _, sample in labeled_samples], "Enrolling")
        self.rejected_samples: list[tuple[ImageSample, InputError]] = []
        self.subject_columns: dict[str, int] = {}
        vectors, columns, crops = [], [], []
        for (subject_id, sample), photo in zip(labeled_samples, photos, strict=True):
            if isinstance(photo, InputError):
                self.rejected_samples.append((sample, photo))
                continue
            vectors.append(photo.templates[space])
            columns.append(self.subject_columns.setdefault(subject_id, len(self.subject_columns)))
            crops.append(Crop.from_bytes(photo.crop))
        if len(self.subject_columns) < 2:
            example = "".join(
                f"; {sample.paths[0]}: {error}" for sample, error in self.rejected_samples[:1]
            )
            raise InputError(
                "at least two people need a usable gallery photo, "
                f"got {len(self.subject_columns)}{example}"
            )
        self.gallery = InMemoryGallery(np.array(vectors), np.array(columns), crops)
        self.galleries = {modality: self.gallery}  # every space that a decision searches
        self.enrolled_paths = {sample.paths for _, sample in labeled_samples}

    def enroll_thermal_photos(self, subjects: Mapping[str, SubjectSamples]) -> None:
        """Also enroll the gallery samples of `subjects` as thermal photos, in a second space."""
        enrolled = {subject_id: subjects[subject_id] for subject_id in self.subject_columns}
        thermal = Trial(self.pipeline, Modality.THERMAL_TO_THERMAL, enrolled)
        columns = np.array([self.subject_columns[name] for name in thermal.subject_columns])
        gallery = replace(thermal.gallery, subjects=columns[thermal.gallery.subjects])
        self.galleries[Modality.THERMAL_TO_THERMAL] = gallery
        self.rejected_samples += thermal.rejected_samples

    def exclude_subject(self, subject: int) -> dict[Modality, LeaveOneOutGallery]:
        """Return `galleries` without `subject`, for a non-mated search."""
        return {key: LeaveOneOutGallery(item, subject) for key, item in self.galleries.items()}

    def encode_attempts(
        self, labeled_samples: Iterable[tuple[str, ImageSample]], condition: str
    ) -> list[ProbeAttempt]:
        """Encode each (subject id, sample) pair as a probe under `condition`."""
        if condition != "clean" and self.modality is not self.modality.gallery_modality:
            raise InputError(
                "simulated conditions apply to visible probes only, "
                f"got condition {condition!r} with modality {self.modality}"
            )

        def encode_attempt(labeled_sample: tuple[str, ImageSample]) -> ProbeAttempt:
            subject_id, sample = labeled_sample

            def encode_probe() -> Probe:
                return self.pipeline.encode_probe(self.modality, simulate_frames(sample, condition))

            return ProbeAttempt(subject_id, sample, skip_if_no_face(encode_probe, sample))

        return map_parallel(encode_attempt, list(labeled_samples), f"Probes, {condition}")

    def score_probe(self, probe: Probe | None, rule: RerankRule) -> Floats:
        """Return the probe's final score for every subject, in column order."""
        scores = np.full(len(self.subject_columns), NO_FACE_SCORE, np.float32)
        if probe:
            parameters = SearchParameters(len(scores), rerank_rule=rule)
            hits = self.pipeline.score_candidates([probe], self.gallery, parameters)[0].hits
            scores[hits.subjects] = _enforce_rank_order(hits.scores)
        return scores

    def score_attempts(
        self, attempts: Sequence[ProbeAttempt], rule: RerankRule = RerankRule.FUSED
    ) -> ScoreMatrix:
        """Return the score matrix of `attempts`, whose subjects must all be enrolled."""
        if not attempts:
            raise InputError("no enrolled person has a photo left over to be a probe")
        rows = map_parallel(
            lambda attempt: self.score_probe(attempt.probe, rule), attempts, "Ranking"
        )
        mated_columns = [self.subject_columns[attempt.subject_id] for attempt in attempts]
        return ScoreMatrix(np.array(rows), np.array(mated_columns))

    def list_mated_samples(
        self, subjects: Mapping[str, SubjectSamples], max_per_subject: int
    ) -> list[tuple[str, ImageSample]]:
        """Return up to `max_per_subject` probe samples of each enrolled subject."""
        return [
            (subject_id, sample)
            for subject_id in self.subject_columns
            for sample in subjects[subject_id].probes[:max_per_subject]
        ]


def _enforce_rank_order(scores: Floats) -> Floats:
    """Shift the rescored hits above the rest, which the paper's rules always rank them before."""
    if len(scores) > RESCORED_COUNT and scores[RESCORED_COUNT - 1] < scores[RESCORED_COUNT]:
        shift = scores[RESCORED_COUNT] - scores[RESCORED_COUNT - 1] + 1e-5
        return np.concatenate([scores[:RESCORED_COUNT] + shift, scores[RESCORED_COUNT:]])
    return scores
