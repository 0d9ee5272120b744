"""Losses between predicted tilt fields, (N, 2, H, W), and ground-truth fields, (N, H, W, 2)."""

import torch
from torch import Tensor

from standoff_models.training.data.pairs import FIELD_SIZE
from standoff_models.training.tensors import DEVICE

# Landmark errors are larger than turbulence tilt and much less predictable. At full weight they
# dominate the loss, and the predictor stops learning tilt.
_MISALIGNMENT_WEIGHT = 0.1

_Y, _X = torch.meshgrid(*[torch.arange(float(FIELD_SIZE), device=DEVICE)] * 2, indexing="ij")
_FACE_WEIGHTS = 0.15 + torch.exp(-((((_X - 13.5) / 9) ** 2 + ((_Y - 16) / 10) ** 2) ** 2))
_ERROR_SCALE = (_FACE_WEIGHTS / _FACE_WEIGHTS.sum() / 2).sqrt()
_SIMILARITY_FIELDS = ((_X**0, _X * 0), (_X * 0, _X**0), (_X, _Y), (-_Y, _X))
_MISALIGNMENT_BASIS: Tensor = torch.linalg.qr(
    torch.stack(
        [(torch.stack(field) * _ERROR_SCALE).flatten() for field in _SIMILARITY_FIELDS], dim=1
    )
)[0]


def compute_squared_error(predicted: Tensor, fields: Tensor) -> Tensor:
    """Return the elementwise squared error between `predicted` and `fields`."""
    return (predicted - fields.permute(0, 3, 1, 2)).square()


def compute_face_field_error(predicted: Tensor, fields: Tensor) -> Tensor:
    """Return each chip's mean squared error in pixels, weighted toward the face region.

    The similarity-transform component of the error is weighted by `_MISALIGNMENT_WEIGHT`.
    """
    errors = ((predicted - fields.permute(0, 3, 1, 2)) * _ERROR_SCALE).flatten(1)
    misalignment = (errors @ _MISALIGNMENT_BASIS).square().sum(dim=1)
    return errors.square().sum(dim=1) - (1 - _MISALIGNMENT_WEIGHT) * misalignment
