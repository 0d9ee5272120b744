"""Random geometric and photometric distortions of chips, applied to batches of tensors.

Coordinates are complex numbers x + iy, in [-1, 1] over the chip.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from standoff_models.detection.alignment import CHIP_LANDMARKS, CHIP_SIZE, CROP_SCALE
from standoff_models.simulation.canvas import CANVAS_LANDMARKS, CANVAS_SIZE
from standoff_models.training.tensors import DEVICE

_AXIS = (torch.arange(CHIP_SIZE, device=DEVICE) + 0.5) * 2 / CHIP_SIZE - 1
_POINTS = torch.complex(*torch.meshgrid(_AXIS, _AXIS, indexing="xy"))
_LANDMARK_COLUMNS, _LANDMARK_ROWS = CHIP_LANDMARKS.astype(int).T.tolist()
_INNER_FACE = ..., slice(40, 100), slice(28, 84)
_CANVAS_SCALE = CROP_SCALE * CHIP_SIZE / CANVAS_SIZE
_CANVAS_CENTER = complex(
    *(CANVAS_LANDMARKS[0] - CROP_SCALE * (CHIP_LANDMARKS[0] - 55.5) + 0.5) * 2 / CANVAS_SIZE - 1
)
# The RMS displacement of the inner face, in chip pixels, up to which a warp is too mild to be a
# positive example, and from which it has full weight.
_HARMLESS_SHIFT, _HARMFUL_SHIFT = 0.8, 1.8


def _sample_uniform(count: int, low: float, high: float) -> Tensor:
    """Sample one value for each of `count` examples, with shape (count, 1, 1)."""
    return low + (high - low) * torch.rand(count, 1, 1, device=DEVICE)


def _sample_complex(count: int, sigma: float) -> Tensor:
    return sigma * math.sqrt(2) * torch.randn(count, 1, 1, dtype=torch.complex64, device=DEVICE)


def _sample_mask(count: int, probability: float) -> Tensor:
    return _sample_uniform(count, 0, 1) < probability


def _sample_direction(count: int) -> Tensor:
    """Sample unit complex numbers, half of them along an image axis."""
    quarter_turns = _sample_uniform(count, 0, 4)
    quarter_turns = torch.where(_sample_mask(count, 0.5), quarter_turns.floor(), quarter_turns)
    return torch.exp(0.5j * math.pi * quarter_turns)


def _sample_noise(count: int, min_cell_count: int, max_cell_count: int) -> Tensor:
    """Sample smooth Gaussian noise, at one random scale for each half of the batch."""
    halves = []
    for half_count in (count // 2, count - count // 2):
        cell_count = int(torch.randint(min_cell_count, max_cell_count + 1, ()))
        cells = torch.randn(half_count, 1, cell_count, cell_count, device=DEVICE)
        halves.append(functional.interpolate(cells, CHIP_SIZE, mode="bicubic")[:, 0])
    return torch.cat(halves)


def _sample_lens_shift(count: int) -> Tensor:
    """Return the displacement of a barrel or pincushion lens with a random center and profile."""
    offsets = _POINTS - _sample_complex(count, 0.15) - 0.1j
    profile = offsets.abs() ** _sample_uniform(count, 0.5, 2)
    strength = torch.where(_sample_mask(count, 0.65), _sample_uniform(count, 0.35, 1.1), -0.32)
    return offsets * profile * strength


def _sample_twist_shift(count: int) -> Tensor:
    """Return the displacement of a local rotation and magnification."""
    offsets = _POINTS - _sample_complex(count, 0.2)
    falloff = torch.exp(-((offsets.abs() / _sample_uniform(count, 0.35, 1.2)) ** 2))
    return offsets * (
        torch.exp(_sample_direction(count) * _sample_uniform(count, 0.4, 1.1) * falloff) - 1
    )


def _sample_projective_shift(count: int) -> Tensor:
    """Return the displacement of a stretch, a shear and a keystone."""
    stretched = _POINTS + _sample_complex(count, 0.16) * _POINTS.conj()
    depth = 1 + (_POINTS * _sample_direction(count)).real * _sample_uniform(count, 0, 0.45)
    return stretched / depth - _POINTS


def _sample_wave_shift(count: int) -> Tensor:
    """Return the displacement of two plane waves, as from rolling shutter or rippled glass."""
    shift = torch.zeros_like(_POINTS)
    for probability in (1, 0.5):
        frequency = torch.exp(_sample_uniform(count, 0.6, 2.8))
        phase = frequency * (_POINTS * _sample_direction(count)).real + _sample_uniform(count, 0, 7)
        amplitude = _sample_uniform(count, 0.3, 0.9) / frequency * _sample_mask(count, probability)
        shift = shift + amplitude * _sample_direction(count) * torch.sin(phase)
    return shift


def _sample_field_shift(count: int) -> Tensor:
    field = torch.complex(_sample_noise(count, 3, 9), _sample_noise(count, 3, 9))
    return field * _sample_uniform(count, 0.05, 0.12)


def _realign_points(points: Tensor) -> Tensor:
    """Apply the similarity transform that best returns the landmarks in `points` to their own."""
    source = points[:, _LANDMARK_ROWS, _LANDMARK_COLUMNS][:, :, None]
    target = _POINTS[_LANDMARK_ROWS, _LANDMARK_COLUMNS][None, :, None]
    source_center = source.mean(dim=1, keepdim=True)
    centered = source - source_center
    covariance = (centered.conj() * target).sum(dim=1, keepdim=True)
    similarity = covariance / centered.abs().square().sum(dim=1, keepdim=True)
    return (points - source_center) * similarity + target.mean()


def _sample_warps(count: int) -> tuple[Tensor, Tensor]:
    """Sample realigned displacement fields, and return them with their weights in [0, 1]."""
    samplers = (
        *[_sample_lens_shift, _sample_twist_shift, _sample_wave_shift] * 2,
        _sample_projective_shift,
        _sample_field_shift,
    )
    family_count = math.ceil(count / len(samplers))
    shifts = torch.cat([sample_shift(family_count) for sample_shift in samplers])[:count]
    shifts = _realign_points(_POINTS + shifts) - _POINTS
    rms_shifts = shifts[_INNER_FACE].abs().square().mean(dim=(1, 2)).sqrt() * CHIP_SIZE / 2
    return shifts, ((rms_shifts - _HARMLESS_SHIFT) / (_HARMFUL_SHIFT - _HARMLESS_SHIFT)).clamp(0, 1)


def _extract_chips(canvases: Tensor, shifts: Tensor) -> Tensor:
    """Extract chips from NCHW `canvases`, displaced by `shifts` and a random alignment error."""
    count = len(canvases)
    points = _POINTS * (1 + _sample_complex(count, 0.03)) + _sample_complex(count, 0.015) + shifts
    grid = torch.view_as_real(points * _CANVAS_SCALE + _CANVAS_CENTER)
    return functional.grid_sample(canvases, grid, padding_mode="border", align_corners=False)


def _sample_stripes(count: int, period: Tensor, width: Tensor, direction: Tensor) -> Tensor:
    """Return the opacity of parallel lines. `width` is a fraction of `period`."""
    phase = (_POINTS * direction).real / period + _sample_uniform(count, 0, 1)
    distance = ((phase % 1 - 0.5).abs() - width / 2) * period * CHIP_SIZE / 2  # pixels
    return (0.5 - distance).clamp(0, 1)


def _sample_occlusion(count: int) -> Tensor:
    """Return the opacity of a fence, blinds or irregular blotches."""
    period = torch.exp(_sample_uniform(count, -2.2, -0.3))
    width, direction = _sample_uniform(count, 0.22, 0.65) ** 2, _sample_direction(count)
    crossing = _sample_stripes(count, period, width, direction * 1j) * _sample_mask(count, 0.55)
    mesh = torch.maximum(_sample_stripes(count, period, width, direction), crossing)
    blotches = torch.sigmoid(8 * (_sample_noise(count, 6, 30) - _sample_uniform(count, 0.3, 1.2)))
    opacity = torch.where(_sample_mask(count, 0.7), mesh, blotches)
    return opacity * _sample_uniform(count, 0.5, 1.4).clamp(max=1)


def _sample_illumination(count: int) -> Tensor:
    """Return the gain of a hard, one-sided light or an irregular shadow."""
    ramp = (_POINTS * _sample_direction(count)).real + _sample_uniform(count, -0.3, 0.3)
    pattern = torch.where(_sample_mask(count, 0.75), ramp, _sample_noise(count, 3, 8) / 2)
    lit_fraction = torch.sigmoid(pattern * torch.exp(_sample_uniform(count, 1.2, 3.2)))
    shadow_gain = _sample_uniform(count, 0.02, 0.25)
    return shadow_gain + (_sample_uniform(count, 1, 1.7) - shadow_gain) * lit_fraction


def _sample_glare(count: int) -> Tensor:
    """Return the gray levels that an elliptical flare adds."""
    offsets = (_POINTS - _sample_complex(count, 0.25)) * _sample_direction(count)
    radius = _sample_uniform(count, 0.25, 0.7)
    aspect = torch.exp(_sample_uniform(count, -0.6, 1.5).clamp(min=0))
    squared_distance = (offsets.real / aspect).square() + offsets.imag.square()
    return _sample_uniform(count, 130, 330) * torch.exp(-squared_distance / radius**2)


def _apply_random_overlays(chips: Tensor) -> Tensor:
    """Apply an occlusion, a shadow or glare to each of the NCHW 0-255 `chips`."""
    count = len(chips)
    family = _sample_uniform(count, 0, 3)[:, None]
    occluded = chips.lerp(
        _sample_uniform(count, -30, 255)[:, None], _sample_occlusion(count)[:, None]
    )
    relit = torch.where(
        family < 2,
        chips * _sample_illumination(count)[:, None],
        chips + _sample_glare(count)[:, None],
    )
    return torch.where(family < 1.1, occluded, relit).clamp(0, 255)


def distort_canvases(canvases: Tensor) -> tuple[Tensor, Tensor]:
    """Return a distorted chip of each of the NCHW `canvases`, and its weight as an example.

    Three quarters of the chips are warped, and the rest have an overlay.
    """
    count, warped_count = len(canvases), len(canvases) * 3 // 4
    shifts = torch.zeros(count, CHIP_SIZE, CHIP_SIZE, dtype=torch.complex64, device=DEVICE)
    weights = torch.ones(count, device=DEVICE)
    shifts[:warped_count], weights[:warped_count] = _sample_warps(warped_count)
    chips = _extract_chips(canvases, shifts)
    chips[warped_count:] = _apply_random_overlays(chips[warped_count:])
    return chips, weights
