"""Differentiable, batched tilt correction, so that a loss can reach the tilt predictor.

It reproduces the correction that `encoding.tilt` applies in serving.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from standoff_models.encoding.tilt import INVERSION_ITERATIONS


@cache
def _get_pixel_centers(size: int, device: torch.device) -> Tensor:
    """Return each pixel's (x, y) center, in coordinates normalized to [-1, 1]."""
    axis = (torch.arange(size, device=device) + 0.5) * (2 / size) - 1
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"), dim=2)


@cache
def _get_upsampling_matrix(input_size: int, output_size: int, device: torch.device) -> Tensor:
    """Return cubic interpolation as a matrix, whose backward pass is much faster on a GPU."""
    identity = torch.eye(input_size, device=device)[None, None]
    return functional.interpolate(identity, (output_size, input_size), mode="bicubic")[0, 0]


def _warp_images(images: Tensor, shifts: Tensor, interpolation: str) -> Tensor:
    positions = _get_pixel_centers(images.shape[2], images.device) + shifts.permute(0, 2, 3, 1)
    return functional.grid_sample(images, positions, interpolation, "border", align_corners=False)


def unwarp_images(images: Tensor, fields: Tensor) -> Tensor:
    """Remove tilt from square `images`, given coarser `fields` of shape (N, 2, H, W)."""
    shifts = fields * (2 / images.shape[2])
    inverse = -shifts
    for _ in range(INVERSION_ITERATIONS):
        inverse = -_warp_images(shifts, inverse, "bilinear")
    upsampling = _get_upsampling_matrix(fields.shape[2], images.shape[2], images.device)
    return _warp_images(images, upsampling @ inverse @ upsampling.T, "bicubic").clamp(0, 255)
