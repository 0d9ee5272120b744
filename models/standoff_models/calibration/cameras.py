"""The mean template of each named camera, which measures the offset that its lens adds.

The means are kept only in memory, and only as statistics of many faces.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from standoff_models.arrays import Floats

MIN_FACE_COUNT = 20
_MAX_CAMERA_COUNT = 4096  # The least recently used camera is dropped.
_DECAY_INTERVAL = 1000  # observations between halvings, so that a mean follows a changed lens
# A sum starts from noise of this norm, so that a sum of a few faces identifies none of them.
_INITIAL_NOISE_NORM = 3
_MAX_MEAN_SIMILARITY = 0.55  # A higher mean cosine between the faces indicates one person.


@dataclass(frozen=True)
class CameraObservation:
    camera: Hashable
    template: Floats
    reference_key: int | None  # a checksum of the reference that the face clearly shows, if any


class _CameraAccumulator:
    def __init__(self, dimension: int) -> None:
        noise = np.random.default_rng().standard_normal(dimension, np.float32)
        self._sum = noise * (_INITIAL_NOISE_NORM / np.linalg.norm(noise))
        self._face_count = self._repeat_count = self._recognized_count = 0.0
        self._reference_keys: set[int] = set()

    def add_face(self, template: Floats, reference_key: int | None) -> None:
        """Add `template`, unless it shows a reference whose face was already added."""
        if reference_key in self._reference_keys:
            self._repeat_count += 1
        else:
            self._sum += template
            self._face_count += 1
            if reference_key is not None:
                self._reference_keys.add(reference_key)
                self._recognized_count += 1
        if self._face_count + self._repeat_count >= _DECAY_INTERVAL:
            self._sum /= 2
            self._face_count /= 2
            self._repeat_count /= 2
            self._recognized_count /= 2
            self._reference_keys.clear()

    def get_mean(self) -> Floats | None:
        """Return the mean, or None unless it is of `MIN_FACE_COUNT` faces of many people.

        If the camera mostly sees a few enrolled people, the other faces are their poor frames.
        """
        is_varied = (
            self._face_count > self._repeat_count or self._recognized_count >= MIN_FACE_COUNT
        )
        if self._face_count < MIN_FACE_COUNT or not is_varied:
            return None
        mean: Floats = self._sum / np.float32(self._face_count)
        return mean if mean @ mean <= _MAX_MEAN_SIMILARITY else None


class CameraMeans:
    """The accumulators of all cameras, for one template space. Thread-safe."""

    def __init__(self) -> None:
        self._accumulators: OrderedDict[Hashable, _CameraAccumulator] = OrderedDict()
        self._lock = threading.Lock()

    def get_means(self, cameras: Sequence[Hashable]) -> list[Floats | None]:
        """Return the mean template of each of `cameras`, or None where there is none yet."""
        with self._lock:
            accumulators = map(self._accumulators.get, cameras)
            return [accumulator.get_mean() if accumulator else None for accumulator in accumulators]

    def add_observations(self, observations: Sequence[CameraObservation]) -> None:
        with self._lock:
            for observation in observations:
                accumulator = self._accumulators.pop(observation.camera, None)
                accumulator = accumulator or _CameraAccumulator(len(observation.template))
                accumulator.add_face(observation.template, observation.reference_key)
                self._accumulators[observation.camera] = accumulator
                if len(self._accumulators) > _MAX_CAMERA_COUNT:
                    self._accumulators.popitem(last=False)
