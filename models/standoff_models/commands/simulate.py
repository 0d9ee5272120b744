"""Write consecutive frames of a photo as seen through simulated turbulence.

Example:
    standoff simulate photo.jpg --out frames --cn2 5e-14 --range 400 --frames 30
"""

import argparse
import math
from itertools import islice
from pathlib import Path

import numpy as np

from standoff_models.commands import common
from standoff_models.errors import InputError
from standoff_models.imaging.images import encode_jpeg, read_image
from standoff_models.simulation import turbulence

EXPECTED_ERRORS = common.EXPECTED_ERRORS
_MAX_FRAME_SIDE = 4096


class _HelpWithDefaults(
    argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter
):
    """Shows default values, and preserves the line breaks of the description."""


def parse_positive_float(text: str) -> float:
    """Parse `text` as a finite number greater than 0."""
    if not 0 < float(text) < math.inf:
        raise ValueError(f"value must be finite and > 0, got {text}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = _HelpWithDefaults
    parser.add_argument("image", type=Path, help="the undistorted photo")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="output directory")
    strength_group = parser.add_mutually_exclusive_group()
    strength_group.add_argument(
        "--d-over-r0", type=parse_positive_float, default=3.0, help="aperture over r0"
    )
    strength_group.add_argument(
        "--cn2", type=parse_positive_float, help="structure constant, in m^(-2/3)"
    )
    parser.add_argument(
        "--range", type=parse_positive_float, default=300.0, help="path length, in metres"
    )
    parser.add_argument(
        "--aperture", type=parse_positive_float, default=0.05, help="diameter, in metres"
    )
    parser.add_argument("--wavelength", type=parse_positive_float, default=550.0, help="nanometres")
    parser.add_argument(
        "--width", type=parse_positive_float, help="metres that the photo spans; rescales it"
    )
    parser.add_argument("--wind", type=float, default=1.0, help="crosswind speed, in m/s")
    parser.add_argument("--fps", type=parse_positive_float, default=30.0, help="frames per second")
    parser.add_argument("--noise", type=float, default=2.0, help="sigma, in grey levels")
    parser.add_argument(
        "--jpeg", type=int, choices=range(1, 101), default=90, metavar="1-100", help="quality"
    )
    parser.add_argument(
        "--frames", type=common.parse_positive_int, default=1, help="number of frames"
    )
    parser.add_argument("--seed", type=int, default=0, help="random seed")


def run_command(args: argparse.Namespace) -> None:
    """Write `args.frames` simulated JPEG frames to `args.out`."""
    image, wavelength = read_image(args.image.read_bytes()), args.wavelength * 1e-9
    d_over_r0 = args.d_over_r0
    if args.cn2:
        d_over_r0 = args.aperture / turbulence.compute_fried_parameter(
            args.cn2, args.range, wavelength
        )
    atmosphere = turbulence.Atmosphere(
        d_over_r0, args.range, args.aperture, wavelength, args.wind, args.fps
    )
    scale = args.width / atmosphere.pixel_m / image.shape[1] if args.width else 1
    if max(image.shape) * scale > _MAX_FRAME_SIDE:
        raise InputError(
            f"the simulated frame must be at most {_MAX_FRAME_SIDE} px per side, "
            f"got {max(image.shape) * scale:.0f}; pass a smaller --width"
        )
    image = turbulence.rescale_image(image, scale)
    rng = np.random.default_rng(abs(args.seed))
    args.out.mkdir(parents=True, exist_ok=True)
    for index, (irradiance, _) in enumerate(
        islice(turbulence.simulate_frames(image, atmosphere, rng), args.frames)
    ):
        frame = encode_jpeg(turbulence.add_sensor_noise(irradiance, args.noise, rng), args.jpeg)
        (args.out / f"{args.image.stem}-simulated-{index:04}.jpg").write_bytes(frame)
    print(f"Wrote {args.frames} simulated frames at D/r0 {d_over_r0:.2f} to {args.out}")
