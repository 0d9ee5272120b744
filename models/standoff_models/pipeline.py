"""The only path from image to decision, for serving, evaluation, calibration and benchmarks."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import islice, zip_longest

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.calibration import gallery_rule
from standoff_models.calibration.centroids import CohortCentroids
from standoff_models.calibration.estimator import FalseMatchEstimator
from standoff_models.detection.people import Crop, InputImage
from standoff_models.encoding import encoders, enrollment
from standoff_models.encoding.modalities import ModalityModels, create_modality_models
from standoff_models.encoding.photos import EnrollmentPhoto
from standoff_models.encoding.probes import EncodedFrame, Probe
from standoff_models.encoding.quality import Chip
from standoff_models.errors import (
    BodyNotFoundError,
    FaceNotFoundError,
    InputError,
    UnusableImageError,
)
from standoff_models.matching.decisions import (
    decide_match,
    describe_unreachable_rate,
    merge_results,
)
from standoff_models.matching.galleries import InMemoryGallery, SearchableGallery
from standoff_models.matching.ranking import rank_candidates
from standoff_models.matching.scores import (
    ModalityScores,
    apply_camera_mean,
    describe_missing_calibration,
)
from standoff_models.matching.searches import MAX_FRAMES, SearchParameters, SearchResult
from standoff_models.matching.whitened import WhitenedSearch, uses_gallery_rule
from standoff_models.modalities import Modality
from standoff_models.packs.calibration import Calibration, ProbeCondition
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.runtime.loading import NetworkCache
from standoff_models.runtime.sessions import Runtime
from standoff_models.tracking.face_bodies import associate_faces
from standoff_models.tracking.outliers import remove_outlier_frames

_FUSION_CANDIDATE_COUNT = 50  # taken from each modality before face and body are fused


def _extract_chips(
    models: ModalityModels, images: Iterable[InputImage], *, keep_crop: bool
) -> list[Chip]:
    """Detect and align `images`, skipping frames with no face. One image is decoded at a time."""
    chips, frame_count = [], 0
    for frame_count, image in enumerate(images, 1):
        if frame_count > MAX_FRAMES:
            raise InputError(f"a probe must have 1 to {MAX_FRAMES} frames, got more")
        with suppress(FaceNotFoundError):
            chips.append(models.align_chip(models.locate_primary(image), keep_crop=keep_crop))
    if not frame_count:
        raise InputError(f"a probe must have 1 to {MAX_FRAMES} frames, got 0")
    return chips


def _select_search_modalities(
    modality: Modality, galleries: Mapping[Modality, SearchableGallery]
) -> list[Modality]:
    """Return the keys of `galleries` to search with a probe of `modality`, most accurate first.

    An empty gallery is skipped, so that it takes no share of the target FPIR, unless all are empty.
    """
    available = [key for key in modality.search_modalities if key in galleries]
    if not available:
        expected = " or ".join(modality.search_modalities)
        raise ValueError(f"galleries must have the key {expected}, got {[*map(str, galleries)]}")
    return [key for key in available if galleries[key].template_count] or available[-1:]


def _convert_probe(probe: Probe, modality: Modality) -> Probe:
    """Return `probe` in the space of `modality`, one of its search modalities."""
    if modality is probe.modality:
        return probe
    return replace(probe, modality=modality, template_sum=probe.direct_template_sum)


class Pipeline:
    """Encodes images and searches galleries. Models load on first use, and lists run as batches.

    With `keep_crop`, each encoded frame carries a JPEG crop, for the review of a match.
    """

    def __init__(self, registry: ModelRegistry, runtime: Runtime) -> None:
        self.registry, self.runtime = registry, runtime
        self.networks = NetworkCache(registry, runtime)
        self.modalities = create_modality_models(self.networks)
        self._estimators: dict[Modality, FalseMatchEstimator | None] = {}

    def warm_up(self) -> None:
        """Load and run the face models, so that an invalid pack fails at startup."""
        for role in self.registry.entries:
            if role.modality is Modality.FACE and role.is_network:
                self.networks.warm_up(role)
        if Role.FACE_TILT in self.registry.entries:
            self.networks.get_warping_network(Role.FACE_ENCODER)

    def get_template_dimension(self, kind: Modality) -> int:
        """Return the template length in the primary space of `kind`."""
        return self._measure_dimension(next(iter(self.registry.get_gallery_spaces(kind).values())))

    def _measure_dimension(self, role: Role) -> int:
        """Return the template length of `role`, by encoding a blank chip."""
        preprocessing = self.registry.get_preprocessing(role)
        blank_chip = np.zeros((preprocessing.height, preprocessing.width, 3), np.uint8)
        return len(encoders.encode_chips(self.networks, role, [blank_chip])[0])

    def encode_probes(
        self,
        modality: Modality,
        image_groups: Iterable[Iterable[InputImage]],
        *,
        keep_crop: bool = False,
    ) -> list[Probe | InputError]:
        """Encode each group of frames as one probe, in one batch. A bad group gives its error."""
        models = self.modalities[modality]
        chip_groups: list[list[Chip] | InputError] = []
        for images in image_groups:
            try:
                chip_groups.append(_extract_chips(models, images, keep_crop=keep_crop))
            except InputError as error:
                chip_groups.append(error.strip_traceback())
        valid_groups = (chips for chips in chip_groups if not isinstance(chips, InputError))
        frames = iter(models.encode_chips([chip for chips in valid_groups for chip in chips]))

        def fuse_group(chips: list[Chip]) -> Probe | InputError:
            try:
                return self.fuse_frames(modality, list(islice(frames, len(chips))))
            except InputError as error:
                return error.strip_traceback()

        return [
            chips if isinstance(chips, InputError) else fuse_group(chips) for chips in chip_groups
        ]

    def encode_probe(
        self, modality: Modality, images: Iterable[InputImage], *, keep_crop: bool = False
    ) -> Probe:
        """Encode `images`, which show one person, and fuse them into a probe."""
        return self.fuse_frames(modality, self.encode_frames(modality, images, keep_crop=keep_crop))

    def encode_frames(
        self, modality: Modality, images: Iterable[InputImage], *, keep_crop: bool = False
    ) -> list[EncodedFrame]:
        """Detect, align and encode `images`, skipping frames with no face."""
        models = self.modalities[modality]
        return models.encode_chips(_extract_chips(models, images, keep_crop=keep_crop))

    def fuse_frames(self, modality: Modality, frames: Sequence[EncodedFrame]) -> Probe:
        """Fuse `frames` into a probe, dropping a face's outlier frames. Raise if there are none."""
        if not frames and modality is Modality.BODY:
            raise BodyNotFoundError("no person was found in the image")
        if not frames:
            raise FaceNotFoundError("no face was found in the image")
        # Body templates vary too much with the viewpoint for outlier detection.
        if len(frames) > 1 and modality is not Modality.BODY:
            frames = remove_outlier_frames(frames)
        probe = Probe.from_frames(modality, frames)
        if error := probe.spectrum_error:
            raise error
        return probe

    def encode_all_faces(
        self, modality: Modality, image: InputImage, *, keep_crop: bool = False
    ) -> list[Probe]:
        """Return a probe for each face in `image`, most prominent first."""
        models = self.modalities[modality]
        frames = models.encode_people(models.locate_all(image), keep_crop=keep_crop)
        return [Probe.from_frames(modality, [frame]) for frame in frames]

    def get_tilt_field(self, probe: Probe) -> Floats | None:
        """Return the tilt field of the probe's best frame, or None if there is no tilt model."""
        return self.modalities[probe.modality].get_tilt_field(probe.best_frame)

    def get_estimator(self, modality: Modality) -> FalseMatchEstimator | None:
        """Return the cached estimator of `modality`, or None if it has no calibration."""
        if modality not in self._estimators:
            estimator = None
            if calibration := self.registry.calibrations.get(modality):
                estimator = FalseMatchEstimator(calibration, self.load_centroids(modality))
            self._estimators[modality] = estimator
        return self._estimators[modality]

    def load_centroids(self, modality: Modality) -> CohortCentroids | None:
        """Load the cohort centroids of the space that `modality` searches, if it has any."""
        path = self.registry.get_cohort_centroids_path(modality)
        return CohortCentroids.load(path) if path else None

    def replace_calibration(self, modality: Modality, calibration: Calibration | None) -> Pipeline:
        """Return a pipeline with the same models, which decides `modality` by `calibration`."""
        centroids = self.load_centroids(modality)
        estimator = FalseMatchEstimator(calibration, centroids) if calibration else None
        pipeline = copy(self)
        pipeline._estimators = self._estimators | {modality: estimator}
        return pipeline

    def uses_camera_means(self, modality: Modality) -> bool:
        """Return whether a camera's mean template can correct the scores of `modality`."""
        estimator = self.get_estimator(modality)
        return modality is Modality.FACE and bool(estimator and estimator.centroids)

    def describe_rate_basis(self, modality: Modality) -> str:
        """Return what the stated rates of `modality` rest on."""
        calibration = self.registry.calibrations.get(modality)
        gallery_basis = f"each gallery's own scores, from {gallery_rule.MIN_SUBJECT_COUNT} subjects"
        if calibration is None:
            return gallery_basis
        if calibration.gallery_exponent is None:
            return f"calibration: {calibration.source}"
        return f"{gallery_basis}; calibration: {calibration.source}"

    def find_unmatchable_reason(
        self, modality: Modality, subject_count: int, template_count: int, target_fpir: float
    ) -> str:
        """Return why no probe can match in a `modality` space of this size, or "" if one can."""
        estimator = self.get_estimator(modality)
        if uses_gallery_rule(estimator, subject_count):
            return describe_unreachable_rate(gallery_rule.MIN_FPIR, target_fpir)
        if reason := describe_missing_calibration(estimator, modality, subject_count):
            return reason
        assert estimator is not None
        min_fpir = estimator.compute_min_fpir(ProbeCondition(), subject_count, template_count)
        return describe_unreachable_rate(min_fpir, target_fpir)

    def check_gallery(self, modality: Modality, gallery: SearchableGallery) -> str:
        """Return why `gallery` fails the gallery rule's self-check, or "" if it does not."""
        estimator = self.get_estimator(modality)
        if not uses_gallery_rule(estimator, gallery.subject_count):
            return ""
        dimension = self._measure_dimension(self.registry.get_gallery_role(modality))
        search = WhitenedSearch.create_if_applicable(estimator, gallery, dimension)
        return search.undecided_reason if search else ""

    def score_candidates(
        self,
        probes: Sequence[Probe],
        gallery: SearchableGallery,
        parameters: SearchParameters,
        cohort: SearchableGallery | None = None,
    ) -> list[ModalityScores]:
        """Rank `gallery` for each of `probes`, which have one modality, without a decision."""
        if not probes:
            return []
        modality = probes[0].modality
        estimator = self.get_estimator(modality) if parameters.rerank_rule.is_calibrated else None
        models = self.modalities[modality]
        return rank_candidates(models, estimator, probes, gallery, parameters, cohort)

    def identify(
        self,
        probes: Sequence[Probe],
        galleries: Mapping[Modality, SearchableGallery],
        parameters: SearchParameters,
        body_probes: Sequence[Probe] = (),
        *,
        cohorts: Mapping[Modality, SearchableGallery] | None = None,
        camera_means: Sequence[Floats | None] = (),
    ) -> list[SearchResult]:
        """Search for all `probes` in one batch, and return a result for each.

        Args:
            probes: Probes of one modality.
            galleries: The templates for one or more of that modality's `search_modalities`. A
                thermal probe has two: thermal photos and visible photos. Each search is another
                opportunity for a false match, so they share the target FPIR equally.
            parameters: The candidate count, target FPIR and re-ranking rule.
            body_probes: If given, the body of each of `probes`. It is searched in
                `galleries[Modality.BODY]`, and its scores are fused with the face's.
            cohorts: If `galleries` hold one claimed subject, the other subjects of its gallery.
            camera_means: If given, the mean face template of each probe's camera, or None.
        """
        if not probes:
            return []
        search_modalities = _select_search_modalities(probes[0].modality, galleries)
        parameters = replace(
            parameters, fpir_divisor=parameters.fpir_divisor * len(search_modalities)
        )
        ranking_parameters, body_scores = parameters, []
        if body_probes:
            candidate_count = max(parameters.candidate_count, _FUSION_CANDIDATE_COUNT)
            ranking_parameters = replace(parameters, candidate_count=candidate_count)
            body_scores.append(
                self.score_candidates(body_probes, galleries[Modality.BODY], ranking_parameters)
            )
        results_by_space = []
        for modality in search_modalities:
            converted = [_convert_probe(probe, modality) for probe in probes]
            cohort = (cohorts or {}).get(modality)
            scores = [
                apply_camera_mean(item, camera_mean)
                for item, camera_mean in zip_longest(
                    self.score_candidates(
                        converted, galleries[modality], ranking_parameters, cohort
                    ),
                    camera_means,
                )
            ]
            scores_by_probe = zip(scores, *body_scores, strict=True)
            results_by_space.append([decide_match(group, parameters) for group in scores_by_probe])
        return [
            merge_results(results, parameters.candidate_count)
            for results in zip(*results_by_space, strict=True)
        ]

    def encode_reference(self, modality: Modality, image: InputImage) -> InMemoryGallery:
        """Encode `image` as a one-template gallery, to verify a probe of `modality` against."""
        models = self.modalities[modality.gallery_modality]
        try:
            person = enrollment.locate_reference(models, image)
        except InputError as error:
            error.args = (f"the reference: {error}",)
            raise
        template, is_distorted = self.modalities[modality].encode_gallery_photo(person)
        return InMemoryGallery(
            template[None], np.zeros(1, np.int64), [person.extract_crop()], is_distorted
        )

    def encode_enrollment_photo(self, kind: Modality, image: InputImage) -> EnrollmentPhoto:
        """Check that `image` can be enrolled, and encode it in every gallery space of `kind`."""
        return enrollment.encode_enrollment_photo(self.modalities[kind], image)

    def encode_body_of_face(self, image: InputImage) -> EnrollmentPhoto:
        """Check and encode, for enrollment, the body of the face in the box of `image`."""
        assert image.box is not None
        models = self.modalities[Modality.BODY]
        bodies = models.locate_all(InputImage(image.source))
        index = associate_faces([image.box], [body.box for body in bodies]).get(0)
        if index is None:
            raise BodyNotFoundError("the face is on no body, or on several")
        return enrollment.encode_detected_body(models, bodies[index])

    def encode_stored_crop(self, kind: Modality, space: str, crop: Crop) -> Floats:
        """Return the template in `space` of an enrolled photo, from its stored `crop`."""
        role = self.registry.get_gallery_spaces(kind)[space]
        return self.modalities[kind].encode_gallery_template(crop.to_person(kind), role)

    def find_quality_issue(self, kind: Modality, crop: Crop) -> UnusableImageError | None:
        """Return the error that enrollment would now give for a stored `crop`, if any."""
        return enrollment.check_stored_crop(self.modalities[kind], crop)
