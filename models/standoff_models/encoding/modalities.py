"""The models of each modality: detection, alignment, quality assessment and encoding."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np

from standoff_models.arrays import Floats, Pixels, l2_normalize
from standoff_models.detection import locators
from standoff_models.detection.bodies import BodyLocator
from standoff_models.detection.people import (
    InputImage,
    LocatedFace,
    LocatedInfraredFace,
    LocatedPerson,
)
from standoff_models.encoding import encoders, quality, tilt
from standoff_models.encoding.input_checks import InputChecker, has_wrong_aspect
from standoff_models.encoding.probes import EncodedFrame, Probe
from standoff_models.encoding.quality import Chip, QualityScores
from standoff_models.encoding.registration import (
    MIN_FUSION_CHIPS,
    compute_registered_mean,
    unwarp_jointly,
)
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role, Task
from standoff_models.runtime.loading import NetworkCache

_MIRROR_WEIGHT = 0.5  # Flip augmentation stabilizes a gallery template at no cost per probe.
_UNWARPED_WEIGHTS = (0.48, 0.72)  # of the unwarped template, at tilt severity 0 and 1
# Refinement does not change a rank-1 candidate with this score and margin.
_DECISIVE_SCORE, _DECISIVE_MARGIN = 0.5, 0.12
_SINGLE_FRAME_MARGIN = 0.06  # Refining one frame is slow, and seldom overturns a wider margin.
QualityAssessment = tuple[QualityScores, Floats | None]  # with the tilt field, if one was predicted
_QualityEstimate = tuple[float | None, float | None]  # overall quality and RMS tilt


def _is_decisive(scores: Floats) -> bool:
    """Return whether the first of the descending `scores` is too far ahead to be overturned."""
    rank2_score = scores[1] if len(scores) > 1 else -1
    return bool(scores[0] >= max(_DECISIVE_SCORE, rank2_score + _DECISIVE_MARGIN))


class ModalityModels:
    """The processing shared by all modalities. Some infrared ones use this class directly."""

    saturation_size: ClassVar[float] = 64  # pixels; a larger size does not raise quality
    pools_templates: ClassVar[bool] = False  # whether a subject's mean template is also scored
    unwarps_chips: ClassVar[bool] = False  # whether a degraded chip is unwarped before encoding

    def __init__(
        self, modality: Modality, networks: NetworkCache, locator: locators.Locator
    ) -> None:
        self.modality, self.networks, self.locator = modality, networks, locator
        self._input_checker = InputChecker(networks)
        registry = networks.registry
        self.probe_role = registry.get_probe_role(modality)
        self.gallery_role = registry.get_gallery_role(modality)
        self.tilt_role = registry.find_role(modality, Task.TILT)

    def locate_primary(self, image: InputImage) -> LocatedPerson:
        return self.locator.locate_primary(image)

    def locate_all(self, image: InputImage) -> Sequence[LocatedPerson]:
        return self.locator.locate_all(image)

    def align_chip(self, person: LocatedPerson, *, keep_crop: bool = False) -> Chip:
        """Extract the probe encoder's chip. With `keep_crop`, attach a JPEG crop for review."""
        pixels = person.extract_chip(self.networks.registry.get_preprocessing(self.probe_role))
        crop_jpeg = person.extract_crop().jpeg if keep_crop else None
        if isinstance(person, LocatedFace):
            width, undetected = float(min(person.box[2:])), person.confidence == 0
            yaw, roll = quality.estimate_pose(person.landmarks)
            return Chip(
                pixels, person.box, width, yaw, roll, undetected, crop_jpeg, person.confidence
            )
        return Chip(pixels, person.box, float(person.box[3]), crop_jpeg=crop_jpeg)

    def encode_people(
        self, people: Iterable[LocatedPerson], *, keep_crop: bool = False
    ) -> list[EncodedFrame]:
        """Align and encode `people`. With `keep_crop`, each frame carries a JPEG crop."""
        chips = [self.align_chip(person, keep_crop=keep_crop) for person in people]
        return self.encode_chips(chips)

    def encode_chips(self, chips: Sequence[Chip]) -> list[EncodedFrame]:
        """Assess and encode `chips`, in order.

        Each network processes all its chips together, for GPU batching and CPU cache locality.
        """
        if not chips:
            return []
        assessments = self.assess_quality(chips)
        roles = [self._select_role(scores) for scores, _ in assessments]
        wrong_spectra = self.find_wrong_spectra(chips)
        frames: dict[int, EncodedFrame] = {}
        for role in dict.fromkeys(roles):
            indices = [index for index, chip_role in enumerate(roles) if chip_role is role]
            fields = [assessments[i][1] if self.unwarps_chips else None for i in indices]
            inputs = [
                tilt.unwarp_chip(chips[index].pixels, field)
                for index, field in zip(indices, fields, strict=True)
            ]
            embeddings = encoders.compute_embeddings(self.networks, role, inputs)
            for index, embedding in zip(indices, embeddings, strict=True):
                chip, (scores, field) = chips[index], assessments[index]
                norm = float(np.linalg.norm(embedding)) if role is Role.FACE_ENCODER else None
                template = l2_normalize(embedding)
                frames[index] = EncodedFrame(
                    chip.pixels,
                    template,
                    chip.box,
                    scores,
                    chip.crop_jpeg,
                    norm,
                    field,
                    has_wrong_spectrum=wrong_spectra[index],
                )
        return [frames[index] for index in range(len(chips))]

    def find_wrong_spectra(
        self, chips: Sequence[Chip], *, is_gallery_photo: bool = False
    ) -> list[bool]:
        """Return whether each of `chips` shows a face in another spectrum than this modality's."""
        flags = self._input_checker.find_wrong_spectra(
            self.modality, chips, is_gallery_photo=is_gallery_photo
        )
        return [flag and not chip.undetected for chip, flag in zip(chips, flags, strict=True)]

    def _select_role(self, scores: QualityScores) -> Role:
        """Return the role that encodes a chip with these quality `scores`."""
        return self.probe_role

    def _encode_chip(self, role: Role, chip: Pixels) -> Floats:
        template: Floats = encoders.encode_chips(self.networks, role, [chip])[0]
        return template

    def assess_quality(self, chips: Sequence[Chip]) -> list[QualityAssessment]:
        """Return each chip's quality scores, with its tilt field if the chip is degraded."""
        estimates = self._predict_quality(chips)
        # The quality model's tilt estimate is approximate, and is used only for a good face.
        degraded_indices = [
            index
            for index, (overall, _) in enumerate(estimates)
            if (overall or 0) < quality.GOOD_QUALITY
        ]
        fields: dict[int, Floats] = {}
        if self.tilt_role and degraded_indices:
            pixels = [chips[index].pixels for index in degraded_indices]
            predicted_fields = encoders.predict_tilt(self.networks, self.tilt_role, pixels)
            fields = dict(zip(degraded_indices, predicted_fields, strict=True))
        assessments = []
        for index, (chip, (overall, tilt_rms)) in enumerate(zip(chips, estimates, strict=True)):
            turbulence = tilt.compute_tilt_rms(fields[index]) if index in fields else tilt_rms
            scores = quality.measure_quality(chip, self.saturation_size, overall, turbulence)
            assessments.append((scores, fields.get(index)))
        return assessments

    def _predict_quality(self, chips: Sequence[Chip]) -> Sequence[_QualityEstimate]:
        """Return each chip's overall quality and RMS tilt, or None with no quality model."""
        return [(None, None)] * len(chips)

    def encode_gallery_photo(
        self, person: LocatedPerson, role: Role | None = None
    ) -> tuple[Floats, bool]:
        """Return the template of an enrolled `person`, and whether it is of a distorted face.

        `role` defaults to `gallery_role`.
        """
        role = role or self.gallery_role
        chip = person.extract_chip(self.networks.registry.get_preprocessing(role))
        if role.task is Task.GALLERY_ENCODER:
            return self._encode_chip(role, chip), False
        embeddings = encoders.compute_embeddings(self.networks, role, [chip, chip[:, ::-1]])
        original, mirrored = l2_normalize(embeddings)
        is_distorted = (
            role is Role.FACE_ENCODER
            and isinstance(person, LocatedFace)
            and not isinstance(person, LocatedInfraredFace)
            and (has_wrong_aspect(person.landmarks) or self._input_checker.is_distorted(embeddings))
        )
        return l2_normalize(original + _MIRROR_WEIGHT * mirrored), is_distorted

    def encode_gallery_template(self, person: LocatedPerson, role: Role | None = None) -> Floats:
        """Return the template from `encode_gallery_photo`."""
        return self.encode_gallery_photo(person, role)[0]

    def get_tilt_field(self, frame: EncodedFrame) -> Floats | None:
        """Return the tilt field of `frame`, predicted on first use; None with no tilt model."""
        if frame.tilt_field is None and self.tilt_role:
            (frame.tilt_field,) = encoders.predict_tilt(self.networks, self.tilt_role, [frame.chip])
        return frame.tilt_field

    def _encode_unwarped(self, role: Role, frame: EncodedFrame) -> Floats:
        """Encode `frame` unwarped, and mirrored to decorrelate its errors from the first pass."""
        unwarped = tilt.unwarp_chip(frame.chip, self.get_tilt_field(frame))
        return self._encode_chip(role, unwarped[:, ::-1])

    def should_refine(self, probe: Probe, scores: Floats) -> bool:
        """Return whether `refine_template` is worth its cost, given the first-pass top `scores`."""
        has_tilt = self.tilt_role is not None and probe.best_frame.quality.tilt_severity > 0
        return has_tilt and not _is_decisive(scores)

    def refine_template(self, probe: Probe) -> Floats:
        """Return the template of `probe` blended with those of its unwarped best frames."""
        template_sum = probe.template_sum.copy()
        for frame in probe.best_frames:
            if severity := frame.quality.tilt_severity:
                if frame.auxiliary_template is None:
                    frame.auxiliary_template = self._encode_unwarped(self.probe_role, frame)
                blend = float(np.interp(severity, (0, 1), _UNWARPED_WEIGHTS))
                template_sum += frame.weight * blend * (frame.auxiliary_template - frame.template)
        return l2_normalize(template_sum)

    def estimate_d_prime(self, probe: Probe) -> float:
        """Return the expected mated score, in standard deviations above the non-mated mean."""
        return 2 * probe.best_frame.quality.overall


class FaceModels(ModalityModels):
    """The models for visible-light faces."""

    def __init__(self, networks: NetworkCache) -> None:
        super().__init__(Modality.FACE, networks, locators.FaceLocator(networks))

    def _predict_quality(self, chips: Sequence[Chip]) -> Sequence[_QualityEstimate]:
        if Role.FACE_QUALITY not in self.networks.registry.entries:
            return super()._predict_quality(chips)
        estimates = encoders.predict_quality(self.networks, [chip.pixels for chip in chips])
        # The model was trained only on faces, and would rate any sharp texture highly.
        return [
            (0.0 if chip.undetected else overall, tilt_rms)
            for chip, (overall, tilt_rms) in zip(chips, estimates, strict=True)
        ]

    def estimate_d_prime(self, probe: Probe) -> float:
        return float(np.interp(probe.best_frame.quality.overall, (0.25, 0.6, 0.95), (0.3, 3.5, 6)))


class UnwarpingFaceModels(FaceModels):
    """Face models that unwarp a degraded face, and encode it with the adapter if there is one."""

    unwarps_chips = True

    def __init__(self, networks: NetworkCache) -> None:
        super().__init__(networks)
        self._degraded_role = (
            networks.registry.find_role(Modality.FACE, Task.ADAPTER) or self.probe_role
        )

    def _select_role(self, scores: QualityScores) -> Role:
        return self._degraded_role if scores.is_degraded else self.probe_role

    def should_refine(self, probe: Probe, scores: Floats) -> bool:
        if not probe.best_frame.quality.is_degraded:
            return False
        if probe.frame_count == 1 and len(scores) > 1:
            return bool(scores[0] - scores[1] < _SINGLE_FRAME_MARGIN)
        return not _is_decisive(scores)

    def _fuse_chips(self, frames: Sequence[EncodedFrame]) -> Pixels | None:
        chips = [frame.chip for frame in frames]
        fields = [field for frame in frames if (field := self.get_tilt_field(frame)) is not None]
        return compute_registered_mean(unwarp_jointly(chips, fields) if fields else chips)

    def refine_template(self, probe: Probe) -> Floats:
        """Blend in the template of a track's registered mean, or else of its unwarped best frame.

        Both are mirrored, to decorrelate their errors from the first pass.
        """
        if probe.frame_count >= MIN_FUSION_CHIPS and probe.fused_template is None:
            fused_chip = self._fuse_chips(probe.best_frames)
            if fused_chip is not None:
                probe.fused_template = self._encode_chip(self._degraded_role, fused_chip[:, ::-1])
        if probe.fused_template is not None:
            return l2_normalize(probe.template + probe.fused_template)
        frame = probe.best_frame
        if frame.auxiliary_template is None:
            template = self._encode_unwarped(self._degraded_role, frame)
            if frame.quality.tilt_severity == 0:
                # The adapter was trained on simulated degradations; the encoder's errors differ.
                template = template + self._encode_chip(Role.FACE_ENCODER, frame.chip)
            frame.auxiliary_template = template
        weighted_template = np.float32(frame.weight) * frame.auxiliary_template
        return l2_normalize(probe.template_sum + weighted_template)


class ThermalModels(ModalityModels):
    """The models for thermal probes, which are compared with visible and with thermal photos."""

    def __init__(self, networks: NetworkCache) -> None:
        super().__init__(Modality.THERMAL, networks, locators.ThermalLocator(networks))

    def encode_chips(self, chips: Sequence[Chip]) -> list[EncodedFrame]:
        """Encode `chips`, and give each frame its `direct_template` too."""
        frames = super().encode_chips(chips)
        if frames:
            role = self.networks.registry.get_probe_role(Modality.THERMAL_TO_THERMAL)
            templates = encoders.encode_chips(self.networks, role, [chip.pixels for chip in chips])
            for frame, template in zip(frames, templates, strict=True):
                frame.direct_template = template
        return frames


class BodyModels(ModalityModels):
    """The models for whole-body re-identification."""

    saturation_size = 96
    pools_templates = True

    def __init__(self, networks: NetworkCache) -> None:
        super().__init__(Modality.BODY, networks, BodyLocator(networks))

    def estimate_d_prime(self, probe: Probe) -> float:
        return 3 * probe.best_frame.quality.overall


def create_modality_models(networks: NetworkCache) -> dict[Modality, ModalityModels]:
    """Create the models of every modality. No network is loaded until it is used."""
    # Only an ablation has no adapter at all. It gives the paper's pipeline, which does not unwarp.
    registry = networks.registry
    should_unwarp = Role.FACE_ADAPTER in (*registry.entries, *registry.disabled_models)
    all_models = (
        UnwarpingFaceModels(networks) if should_unwarp else FaceModels(networks),
        BodyModels(networks),
        ThermalModels(networks),
        ModalityModels(Modality.THERMAL_TO_THERMAL, networks, locators.ThermalLocator(networks)),
        ModalityModels(Modality.POLARIMETRIC, networks, locators.PolarimetricLocator(networks)),
    )
    return {models.modality: models for models in all_models}
