"""Tilt in real footage, beside the simulated tilts that accuracy is tested with.

The simulated ones are applied to the footage's own scenes and measured by the same optical flow.
"""

import sys
from itertools import islice

import numpy as np
from scipy.stats import kurtosis

from benchmarks import footage
from benchmarks.common import print_header, print_row
from standoff_models.evaluation.conditions import CONDITIONS, NOISE_SIGMA
from standoff_models.simulation import turbulence

GAPS = (8, 16, 32, 64)
FRAME_COUNT = 16  # simulated, for each scene
MARGIN = 16  # Flow is unreliable at the border.


def compute_tilt_statistics(fields):
    """Return tilt statistics of (scene, frame, height, width, 2) fields.

    Each frame's mean shift is removed first, because alignment absorbs it.
    """
    fields = np.array(fields, np.float32)[:, :, MARGIN:-MARGIN, MARGIN:-MARGIN]
    fields -= fields.mean(axis=(2, 3), keepdims=True)

    def format_correlation(first, second):
        return f"{np.mean(first * second) / np.mean(fields**2):.2f}"

    return (
        f"{fields.std():.2f}",
        *(format_correlation(fields[:, :, :, gap:], fields[:, :, :, :-gap]) for gap in GAPS),
        format_correlation(fields[:, 1:], fields[:, :-1]),
        float(kurtosis(fields.ravel())),
    )


def simulate_turbulence(scene, strength, rng):
    frames = islice(
        turbulence.simulate_frames(scene, turbulence.Atmosphere(strength), rng), FRAME_COUNT
    )
    return [turbulence.add_sensor_noise(light, NOISE_SIGMA, rng) for light, _ in frames]


def simulate_tilt_heavy(scene, rng):
    return [CONDITIONS["tilt-heavy"](scene, rng)[0] for _ in range(FRAME_COUNT)]


def main(directory):
    print_header(
        "Frames", "RMS tilt, px", "Correlation at 8 px", *GAPS[1:], "Next frame", "Kurtosis"
    )
    for site in footage.SITES:
        print_row(
            f"real, {site}", *compute_tilt_statistics(footage.load_measured_fields(directory, site))
        )
    windows = footage.select_textured_windows(footage.read_gray_frames(directory, "250m"))
    scenes = [np.dstack([frames[0]] * 3) for frames in windows]
    rng = np.random.default_rng(0)
    simulated = {
        "D/r0 3": [simulate_turbulence(scene, 3, rng) for scene in scenes],
        "D/r0 4.5": [simulate_turbulence(scene, 4.5, rng) for scene in scenes],
        "tilt-heavy": [simulate_tilt_heavy(scene, rng) for scene in scenes],
    }
    for label, clips in simulated.items():
        fields = [footage.measure_motion(np.array(clip)[..., 0].copy()) for clip in clips]
        print_row(f"simulated, {label}", *compute_tilt_statistics(fields))


if __name__ == "__main__":
    main(sys.argv[1])
