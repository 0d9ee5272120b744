"""The state of one face track, and its policy for when to encode."""

import math
from dataclasses import dataclass

from standoff_models.arrays import Floats
from standoff_models.encoding.probes import EncodedFrame, Probe
from standoff_models.modalities import Modality
from standoff_models.tracking.aggregation import TrackAggregator
from standoff_models.tracking.motion import MotionModel
from standoff_models.tracking.observations import FaceObservation, compute_thumbnail_distance

MIN_ENCODING_CONFIDENCE = 0.7  # of the detector, to encode a face or to start a track
MIN_FRAMES = 2  # A single frame may be a false detection.
# Lower than for a caller-supplied track, since one outlier here splits a sighting in two.
_CONSISTENCY_RATIO = 0.45
_NOISE_DISTANCE = 0.02  # Thumbnails at a lower distance differ only by noise.
_OTHER_FACE_DISTANCE = 0.15  # Thumbnails of different faces are further apart.
# A thumbnail distance of this many times the track's moving average suggests an identity switch.
_SWITCH_DISTANCE_RATIO, _DISTANCE_SMOOTHING = 2.5, 0.3
_OCCLUSION_SECONDS = 0.35  # A longer gap in detections also suggests an identity switch.
# A track has converged when it is matched, or its top frames have the weight of three good ones.
_TOP_FRAME_COUNT, _CONVERGED_WEIGHT = 4, 1.8
# Until then, the next frame is encoded immediately if the last one has this fraction of the weight.
_SIGNIFICANT_WEIGHT_FRACTION = 0.3
# Otherwise frames are encoded at an interval, since adjacent ones have correlated errors.
_ENCODING_INTERVAL_SECONDS, _CONVERGED_FRAME_COUNT = 0.2, 20
# A face that has grown by this factor is approaching, so its best frames come later.
_APPROACHING_GROWTH, _APPROACHING_INTERVAL_SECONDS = 1.12, 0.4
# Growth by this factor adds resolution and triggers an encoding, until the face fills a chip.
_SIGNIFICANT_GROWTH, _SATURATION_WIDTH = 1.25, 112
_RECHECK_INTERVAL_SECONDS = 1.0  # for a converged, moving face, to catch an identity switch
_TIMESTAMP_TOLERANCE_SECONDS = 0.02  # so that jitter does not extend an interval by one frame
# An unmatched track is a sighting if it reaches either this duration or this quality.
_MIN_SIGHTING_SECONDS, _MIN_SIGHTING_QUALITY = 0.5, 0.75


@dataclass(frozen=True)
class BestFrame:
    quality: float
    box: Floats  # in the caller's frame
    time: float


class FaceTrack:
    """One tracked face: its motion and its fused probe."""

    def __init__(self, modality: Modality, detection: FaceObservation, time: float) -> None:
        self.modality, self.start = modality, time
        self.motion = MotionModel(detection.box, time)
        self.frame_box = detection.frame_box  # the latest
        self.aggregator = TrackAggregator(_CONSISTENCY_RATIO)
        self.best_frame = BestFrame(-1, detection.frame_box, time)
        self.switch_suspected = False  # whether the associated face may be another person's
        self._detection_count, self._initial_width = 1, float(detection.box[2])
        self._thumbnail = detection.thumbnail
        self._mean_distance = 0.0  # between consecutive thumbnails
        self._encoded_thumbnail, self.encoded_time = detection.thumbnail, -math.inf
        self._max_encoded_width = self.total_weight = self._last_weight = 0.0

    @property
    def end(self) -> float:
        """The time of the last detection."""
        return self.motion.time

    @property
    def probe(self) -> Probe:
        return self.aggregator.probes[0]

    @property
    def is_confirmed(self) -> bool:
        """Whether the track is too long or too good to be a false detection."""
        if self._detection_count > 1 and self.best_frame.quality >= _MIN_SIGHTING_QUALITY:
            return True
        duration = self.end - self.start
        return duration >= _MIN_SIGHTING_SECONDS and self.aggregator.frame_count >= MIN_FRAMES

    def check_appearance(self, detection: FaceObservation, time: float) -> None:
        """Set `switch_suspected` if the thumbnail changed abruptly or after a gap."""
        distance = compute_thumbnail_distance(self._thumbnail, detection.thumbnail)
        switch_distance = _SWITCH_DISTANCE_RATIO * self._mean_distance + _NOISE_DISTANCE
        is_abrupt = self._detection_count > 1 and distance > switch_distance
        was_occluded = time - self.end > _OCCLUSION_SECONDS and distance > _NOISE_DISTANCE
        self.switch_suspected |= is_abrupt or was_occluded
        smoothing = max(_DISTANCE_SMOOTHING, 1 / self._detection_count)
        self._mean_distance += smoothing * (distance - self._mean_distance)

    def may_be_other_face(self, detection: FaceObservation) -> bool:
        """Return whether `detection` is too unlike the last encoded face to skip encoding."""
        distance = compute_thumbnail_distance(self._encoded_thumbnail, detection.thumbnail)
        return self.switch_suspected and distance > _OTHER_FACE_DISTANCE

    def should_encode(
        self, detection: FaceObservation, time: float, matched_fraction: float
    ) -> bool:
        """Return whether encoding `detection` would add information to the track.

        `matched_fraction` is the fraction of the galleries in which the track has a match.
        """
        if detection.confidence < MIN_ENCODING_CONFIDENCE:
            return False
        if self.switch_suspected or self.aggregator.frame_count < MIN_FRAMES:
            return True
        distance = compute_thumbnail_distance(self._encoded_thumbnail, detection.thumbnail)
        if distance < _NOISE_DISTANCE:
            return False
        interval = self._select_encoding_interval(float(detection.box[2]), matched_fraction)
        return time - self.encoded_time >= interval - _TIMESTAMP_TOLERANCE_SECONDS

    def _select_encoding_interval(self, width: float, matched_fraction: float) -> float:
        """Return the seconds between encodings of a moving face of `width` pixels."""
        if matched_fraction == 1:
            return _RECHECK_INTERVAL_SECONDS
        if _SIGNIFICANT_GROWTH * self._max_encoded_width < min(width, _SATURATION_WIDTH):
            return 0
        top_frames = self.probe.best_frames[:_TOP_FRAME_COUNT]
        if matched_fraction or sum(frame.weight for frame in top_frames) >= _CONVERGED_WEIGHT:
            return _RECHECK_INTERVAL_SECONDS
        if self._last_weight >= _SIGNIFICANT_WEIGHT_FRACTION * self.total_weight:
            return 0
        if self.aggregator.frame_count >= _CONVERGED_FRAME_COUNT:
            return _RECHECK_INTERVAL_SECONDS
        is_approaching = width > _APPROACHING_GROWTH * self._initial_width
        return _APPROACHING_INTERVAL_SECONDS if is_approaching else _ENCODING_INTERVAL_SECONDS

    def update_position(self, detection: FaceObservation, time: float) -> None:
        self.motion.update_state(detection.box, time)
        self._thumbnail, self.frame_box = detection.thumbnail, detection.frame_box
        self._detection_count += 1

    def add_frame(self, detection: FaceObservation, frame: EncodedFrame, time: float) -> None:
        """Add an encoded `frame`, which the caller has found consistent with the track."""
        self.aggregator.add_frame(self.modality, frame)
        self.switch_suspected = False
        self._encoded_thumbnail, self.encoded_time = detection.thumbnail, time
        self._max_encoded_width = max(self._max_encoded_width, float(detection.box[2]))
        self.total_weight, self._last_weight = self.total_weight + frame.weight, frame.weight
        if frame.quality.overall > self.best_frame.quality:
            self.best_frame = BestFrame(frame.quality.overall, detection.frame_box, time)

    def merge_track(self, later: FaceTrack) -> None:
        """Merge in the frames and state of `later`, a subsequent track of the same person."""
        for frame in later.probe.best_frames:
            if self.aggregator.is_consistent(self.modality, frame):
                self.aggregator.add_frame(self.modality, frame)
                self.total_weight += frame.weight
        self.best_frame = max(self.best_frame, later.best_frame, key=lambda frame: frame.quality)
        self.frame_box = later.frame_box
        self.motion, self.switch_suspected = later.motion, later.switch_suspected
        self._detection_count += later._detection_count
        self._last_weight = later._last_weight
        self._thumbnail, self._mean_distance = later._thumbnail, later._mean_distance
        self._encoded_thumbnail, self.encoded_time = later._encoded_thumbnail, later.encoded_time
        self._max_encoded_width = max(self._max_encoded_width, later._max_encoded_width)
