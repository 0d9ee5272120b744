"""The motion of real turbulence, measured by optical flow in footage of parked cars."""

from pathlib import Path

import cv2
import numpy as np

from benchmarks.datasets import CACHE_DIRECTORY
from standoff_models.arrays import to_pixels
from standoff_models.encoding import tilt
from standoff_models.evaluation.conditions import FACE_WIDTH, FRAME_SIZE, JPEG_QUALITY, NOISE_SIGMA
from standoff_models.imaging.images import encode_jpeg, read_image
from standoff_models.simulation import turbulence

# For each range: the car's front, clear of foliage, and the width in pixels of its number plate.
SITES = {"250m": (np.s_[600:1900, 500:2200], 463), "500m": (np.s_[1400:1950, 2400:3450], 382)}
PLATE_MM, FACE_MM = 520, 150
WINDOW_COUNT = 6  # from each range
FLOW_WINDOW = 41  # pixels; a narrower one mistakes one cell of a radiator grille for the next
FLOW_GAIN = 16  # The estimator damps the flow where contrast is low.
BLUR = 1.6  # pixels, as in the tilt-heavy condition


def read_gray_frames(directory, site):
    """Return the site's frames in order, scaled so that a face would be as wide as a probe's."""
    region, plate = SITES[site]
    scale = (FACE_WIDTH / FACE_MM) / (plate / PLATE_MM)
    paths = sorted((Path(directory) / site).glob("*.jpg"), key=lambda path: int(path.stem))
    frames = (cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)[region] for path in paths)
    return np.array([turbulence.rescale_image(frame, scale) for frame in frames])


def select_textured_windows(frames):
    """Return the most textured squares as (window, frame, FRAME_SIZE, FRAME_SIZE)."""
    texture = cv2.cornerMinEigenVal(to_pixels(frames.mean(axis=0)), 15)
    rows, columns = (range(0, side - FRAME_SIZE + 1, FRAME_SIZE // 2) for side in texture.shape)
    squares = [np.s_[y : y + FRAME_SIZE, x : x + FRAME_SIZE] for y in rows for x in columns]
    squares.sort(key=lambda square: -np.quantile(texture[square], 0.25))
    return np.array([frames[:, *square] for square in squares[:WINDOW_COUNT]])


def measure_motion(frames):
    """Return each frame's tilt field, relative to the frames' mean geometry."""
    estimator = cv2.FarnebackOpticalFlow.create(
        numLevels=2,
        winSize=FLOW_WINDOW,
        numIters=3,
        polyN=7,
        polySigma=1.5,
        flags=cv2.OPTFLOW_FARNEBACK_GAUSSIAN,
    )
    frames = frames * np.float32(FLOW_GAIN)
    flows = np.zeros((*frames.shape, 2), np.float32)
    for _ in range(2):
        mean_frame = np.mean([*map(tilt.warp_image, frames, flows, strict=True)], axis=0)
        flows = np.array([estimator.calc(mean_frame, frame, None) for frame in frames])
        flows -= flows.mean(axis=0)
    return np.array([tilt.invert_field(flow) for flow in flows])


def load_measured_fields(directory, site):
    """Return the site's tilt fields as (window, frame, FRAME_SIZE, FRAME_SIZE, 2), cached."""
    cache_path = CACHE_DIRECTORY / f"motion-{site}.npy"
    if not cache_path.exists():
        fields = [*map(measure_motion, select_textured_windows(read_gray_frames(directory, site)))]
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        np.save(cache_path, np.array(fields, np.float16))
    return np.load(cache_path, mmap_mode="r")


def warp_probes(directory, paths, draw):
    """Return one frame per photo, warped by a measured field. The two ranges alternate."""
    sites, probes = [load_measured_fields(directory, site) for site in SITES], []
    for index, path in enumerate(paths):
        rng, fields = np.random.default_rng([index, draw]), sites[(index + draw) % len(sites)]
        field = fields[*rng.integers(fields.shape[:2])].astype(np.float32)
        light = tilt.warp_image(read_image(path.read_bytes()).astype(np.float32), field)
        frame = turbulence.add_sensor_noise(cv2.GaussianBlur(light, (0, 0), BLUR), NOISE_SIGMA, rng)
        probes.append([encode_jpeg(frame, JPEG_QUALITY)])
    return probes
