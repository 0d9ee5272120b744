"""Probes: one or more encoded frames of a person, fused with quality weights."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from standoff_models.arrays import Floats, Pixels, l2_normalize
from standoff_models.encoding.quality import QualityScores
from standoff_models.errors import UnusableImageError, build_spectrum_error
from standoff_models.modalities import Modality
from standoff_models.packs.calibration import ProbeCondition

_MAX_BEST_FRAMES = 8  # kept for pixel fusion; with four, tracks have a third more rank-1 errors


@dataclass
class EncodedFrame:
    """One person's chip, template and quality scores from one image."""

    chip: Pixels
    template: Floats
    box: Floats
    quality: QualityScores
    crop_jpeg: bytes | None = None
    embedding_norm: float | None = None  # set only if the face encoder produced the template
    # Computed lazily and cached, so that repeated searches of a track process each frame once.
    tilt_field: Floats | None = None
    auxiliary_template: Floats | None = None  # the sum of the templates that refine `template`
    direct_template: Floats | None = None  # a thermal frame's, for comparison with thermal photos
    has_wrong_spectrum: bool = False

    @property
    def weight(self) -> float:
        """The frame's weight in the fused template."""
        return self.quality.overall**4 + 1e-6


@dataclass
class Probe:
    """A running weighted sum of templates and the best frames, in constant memory."""

    modality: Modality
    best_frames: list[EncodedFrame] = field(default_factory=list)  # by descending weight
    template_sum: Floats = field(default_factory=lambda: np.zeros(1, np.float32))
    frame_count: int = 0
    direct_template_sum: Floats = field(default_factory=lambda: np.zeros(1, np.float32))
    # Of the registered mean of `best_frames`. Cached, so that several galleries share one fusion.
    fused_template: Floats | None = None

    @classmethod
    def from_frames(cls, modality: Modality, frames: Iterable[EncodedFrame]) -> Probe:
        probe = cls(modality)
        for frame in frames:
            probe.add_frame(frame)
        return probe

    def add_frame(self, frame: EncodedFrame) -> None:
        self.template_sum = self.template_sum + np.float32(frame.weight) * frame.template
        if frame.direct_template is not None:
            weighted_template = np.float32(frame.weight) * frame.direct_template
            self.direct_template_sum = self.direct_template_sum + weighted_template
        ranked_frames = sorted([*self.best_frames, frame], key=lambda item: -item.weight)
        self.best_frames = ranked_frames[:_MAX_BEST_FRAMES]
        self.frame_count += 1
        self.fused_template = None

    @property
    def best_frame(self) -> EncodedFrame:
        return self.best_frames[0]

    @property
    def template(self) -> Floats:
        return l2_normalize(self.template_sum)

    @property
    def condition(self) -> ProbeCondition:
        """The calibration condition. A track of sharp frames is treated as a single frame."""
        is_blurred = self.best_frame.quality.is_blurred
        return ProbeCondition(is_blurred, track=is_blurred and self.frame_count > 1)

    @property
    def spectrum_error(self) -> UnusableImageError | None:
        """The error to report if at least half of the best frames are of the wrong spectrum."""
        wrong_count = sum(frame.has_wrong_spectrum for frame in self.best_frames)
        is_wrong = 2 * wrong_count >= len(self.best_frames)
        return build_spectrum_error(self.modality) if is_wrong else None
