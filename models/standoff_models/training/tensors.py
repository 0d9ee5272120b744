"""The training device, and conversion between chips and tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from standoff_models.arrays import Pixels, to_pixels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.backends.cudnn.benchmark = True  # The batch shape is constant within a recipe.


def chips_to_tensor(chips: Pixels | Sequence[Pixels] | Tensor) -> Tensor:
    """Convert NHWC BGR `chips` to an NCHW RGB 0-255 float batch on `DEVICE`, channels-last."""
    pixels = chips if isinstance(chips, Tensor) else torch.from_numpy(np.asarray(chips))
    return pixels.to(DEVICE).flip(3).permute(0, 3, 1, 2).float()


def tensor_to_chips(images: Tensor) -> Pixels:
    """Convert an NCHW RGB batch to NHWC BGR uint8 chips."""
    return to_pixels(images.permute(0, 2, 3, 1).flip(3).cpu().numpy())


def autocast_bfloat16() -> torch.autocast:
    """Return a bfloat16 autocast context, enabled only if the hardware supports bfloat16.

    Emulated bfloat16 is slower than float32.
    """
    is_supported = DEVICE.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_supported)
