"""The simulated test conditions under which accuracy is reported."""

from collections.abc import Callable

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.people import LocatedPerson
from standoff_models.encoding import tilt
from standoff_models.imaging.images import encode_jpeg
from standoff_models.simulation import turbulence

Degradation = Callable[[Pixels, np.random.Generator], list[Pixels]]
NOISE_SIGMA = 2.0  # gray levels
JPEG_QUALITY = 90
TRACK_FRAME_COUNT = 8
FACE_WIDTH, FRAME_SIZE = 95, 180  # the input geometry that the conditions assume, in pixels


def center_face(person: LocatedPerson) -> Pixels:
    """Return a `FRAME_SIZE` square centered on `person`'s face, scaled to `FACE_WIDTH`."""
    scale = FACE_WIDTH / float(person.box[2])
    image = cv2.resize(person.image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    x, y = FRAME_SIZE / 2 - (person.box[:2] + person.box[2:] / 2) * scale
    translation = np.array([[1.0, 0, round(x)], [0, 1, round(y)]])
    size = (FRAME_SIZE, FRAME_SIZE)
    return cv2.warpAffine(image, translation, size, borderMode=cv2.BORDER_REPLICATE)


def _apply_turbulence(image: Pixels, d_over_r0: float, rng: np.random.Generator) -> Floats:
    return next(turbulence.simulate_frames(image, turbulence.Atmosphere(d_over_r0), rng))[0]


def _simulate_far(image: Pixels, rng: np.random.Generator) -> list[Pixels]:
    downscaled = turbulence.rescale_image(image, 96 / 180)
    return [turbulence.add_sensor_noise(_apply_turbulence(downscaled, 3, rng), NOISE_SIGMA, rng)]


def _create_turbulence_condition(d_over_r0: float) -> Degradation:
    return lambda image, rng: [
        turbulence.add_sensor_noise(_apply_turbulence(image, d_over_r0, rng), NOISE_SIGMA, rng)
    ]


def _simulate_heavy_tilt(image: Pixels, rng: np.random.Generator) -> list[Pixels]:
    field = tilt.sample_gaussian_field(rng, image.shape, 3.2, 8)
    blurred = cv2.GaussianBlur(tilt.warp_image(image.astype(np.float32), field), (0, 0), 1.6)
    return [turbulence.add_sensor_noise(blurred, NOISE_SIGMA, rng)]


def _create_track_condition(degrade_frame: Degradation) -> Degradation:
    return lambda image, rng: [degrade_frame(image, rng)[0] for _ in range(TRACK_FRAME_COUNT)]


CONDITIONS: dict[str, Degradation] = {
    "clean": lambda image, _: [image],
    "near": _create_turbulence_condition(4.5),
    "far": _simulate_far,
    "tilt-heavy": _simulate_heavy_tilt,
    "track": _create_track_condition(_simulate_far),
    "tilt-heavy-track": _create_track_condition(_simulate_heavy_tilt),
    # For body crops, which already have a low resolution.
    "weak": _create_turbulence_condition(1.5),
    "medium": _create_turbulence_condition(3),
    "strong": _create_turbulence_condition(6),
}


def simulate_probe(image: Pixels, condition: str, rng: np.random.Generator) -> list[bytes]:
    """Return the JPEG frames of one probe of `image` under `condition`."""
    return [encode_jpeg(frame, JPEG_QUALITY) for frame in CONDITIONS[condition](image, rng)]
