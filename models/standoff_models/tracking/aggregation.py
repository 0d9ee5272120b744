"""Incremental fusion of a track's frames, with identity switch detection and FPIR allocation.

A penalty is a divisor of the target FPIR. Repeated searches of one track are multiple tests, so
each gets a fraction of the target.
"""

from enum import Enum, auto

from standoff_models.encoding.probes import EncodedFrame, Probe
from standoff_models.modalities import Modality

_FINAL_FPIR_FRACTION = 0.8  # The final search has all the frames, and so the most power.
_MAX_MERGED_FRACTION = 0.5  # so that part of the target FPIR remains for the final search
_CONSISTENCY_RATIO = 0.65  # Fewer than one in 500 long-range turbulent frames fall below this.
_INITIAL_COSINE = 0.7  # the prior for the cosine between good frames of a track
_MIN_COSINE = 0.2  # Non-mated frames reach this cosine.
_MIN_SMOOTHING = 0.1  # The moving average covers about the last ten frames.
_MAX_CONSECUTIVE_OUTLIERS = 1  # One more is an identity switch.


def compute_sequential_penalty(search_count: int) -> float:
    """Return the FPIR divisor for search number `search_count` of a track.

    Searches 2^j to 2^(j+1) - 1 use mostly the same frames. That group gets 1 / ((j+1)(j+2)) of the
    target FPIR, and those fractions sum to at most one for a track of any length.
    """
    group = search_count.bit_length()
    return group * (group + 1)


class FrameOutcome(Enum):
    """The result of adding a frame to a track."""

    ACCEPTED = auto()
    OUTLIER = auto()  # The frame is inconsistent with the track, and is buffered separately.
    IDENTITY_SWITCH = auto()  # The track now shows another person, and has been restarted.


class TrackAggregator:
    """Fuses a track's frames into one probe per modality, in constant memory.

    A frame is accepted if its cosine with the track is at least `consistency_ratio` times the
    moving average of that cosine.
    """

    def __init__(self, consistency_ratio: float = _CONSISTENCY_RATIO) -> None:
        self.frame_count = 0  # not reset by an identity switch, which must not reset the penalty
        self._consistency_ratio = consistency_ratio
        self._probes: dict[Modality, Probe] = {}
        self._mean_cosines: dict[Modality, float] = {}  # between a new frame and the track
        self._outliers: dict[Modality, list[EncodedFrame]] = {}  # the latest consecutive ones
        self._face_modality: Modality | None = None  # of the last accepted face frame

    def is_consistent(self, modality: Modality, frame: EncodedFrame) -> bool:
        """Return whether `frame` is similar enough to the track, allowing for lower quality."""
        if (probe := self._probes.get(modality)) is None:
            return True
        quality_ratio = min(1, frame.quality.overall / max(probe.best_frame.quality.overall, 1e-6))
        threshold = self._consistency_ratio * self._mean_cosines[modality] * quality_ratio
        return float(probe.template @ frame.template) >= max(_MIN_COSINE, threshold)

    def add_frame(self, modality: Modality, frame: EncodedFrame) -> FrameOutcome:
        """Accept `frame`, buffer it as an outlier, or restart the track from the outliers."""
        self.frame_count += 1
        outliers = [*self._outliers.pop(modality, []), frame]
        if self.is_consistent(modality, frame):
            self._accept_frame(modality, frame)
            return FrameOutcome.ACCEPTED
        if len(outliers) <= _MAX_CONSECUTIVE_OUTLIERS:
            self._outliers[modality] = outliers
            return FrameOutcome.OUTLIER
        self._probes, self._outliers = {}, {}
        for outlier in reversed(outliers):
            if self.is_consistent(modality, outlier):
                self._accept_frame(modality, outlier)
        return FrameOutcome.IDENTITY_SWITCH

    def _accept_frame(self, modality: Modality, frame: EncodedFrame) -> None:
        if probe := self._probes.get(modality):
            cosine = float(probe.template @ frame.template)
            smoothing = max(1 / (probe.frame_count + 1), _MIN_SMOOTHING)
            self._mean_cosines[modality] += smoothing * (cosine - self._mean_cosines[modality])
        else:
            self._mean_cosines[modality] = _INITIAL_COSINE * frame.quality.overall**2
        self._probes.setdefault(modality, Probe(modality)).add_frame(frame)
        if modality is not Modality.BODY:
            self._face_modality = modality

    @property
    def probes(self) -> list[Probe]:
        """The face probe, then the body probe, omitting either if it has no frames."""
        modalities = (self._face_modality, Modality.BODY)
        return [self._probes[modality] for modality in modalities if modality in self._probes]

    @property
    def penalty(self) -> float:
        """The FPIR divisor for a caller that searches after every frame."""
        return compute_sequential_penalty(self.frame_count)


class FpirBudget:
    """Divides one sighting's target FPIR among its searches, whose fractions sum to at most one."""

    def __init__(self) -> None:
        self.last_penalty: float | None = None  # of the latest early search
        self._early_search_count = 0
        self._early_fraction = 0.0  # spent by this track's early searches
        self._merged_fraction = 0.0  # spent by the tracks merged into this one

    def allocate_penalty(self, *, final: bool) -> float:
        """Return the FPIR divisor for the next early search, or for the `final` one."""
        if final:
            fraction = _FINAL_FPIR_FRACTION if self._early_search_count else 1
            return 1 / (fraction - self._merged_fraction)
        self._early_search_count += 1
        count = self._early_search_count
        self.last_penalty = count * (count + 1) / (1 - _FINAL_FPIR_FRACTION)
        self._early_fraction += 1 / self.last_penalty
        return self.last_penalty

    def can_absorb(self, other: FpirBudget) -> bool:
        """Return whether enough would remain for the final search after `absorb_spending`."""
        spent_fraction = other._early_fraction + other._merged_fraction
        return self._merged_fraction + spent_fraction <= _MAX_MERGED_FRACTION

    def absorb_spending(self, other: FpirBudget) -> None:
        """Charge this budget with the searches of `other`, whose track is being merged."""
        self._merged_fraction += other._early_fraction + other._merged_fraction
