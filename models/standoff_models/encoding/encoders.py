"""Batched inference on chips: templates, tilt fields and quality estimates."""

from collections.abc import Sequence

import numpy as np

from standoff_models.arrays import Floats, Pixels, l2_normalize
from standoff_models.detection.alignment import resize_chip
from standoff_models.encoding import tilt
from standoff_models.errors import ModelError
from standoff_models.packs.roles import Role
from standoff_models.runtime.loading import NetworkCache

Chips = Sequence[Pixels] | Pixels


def _build_batch(networks: NetworkCache, role: Role, chips: Chips) -> Pixels:
    preprocessing = networks.registry.get_preprocessing(role)
    return np.array([resize_chip(chip, preprocessing) for chip in chips])


def compute_embeddings(
    networks: NetworkCache, role: Role, chips: Chips, field: Floats | None = None
) -> Floats:
    """Return the unnormalized embeddings of `chips`, first warping them by `field` if given."""
    batch = _build_batch(networks, role, chips)
    if field is None:
        outputs = networks[role](batch)
    else:
        outputs = networks.get_warping_network(role)(batch, tilt.to_sampling_grid(field))
    embeddings = outputs[0].reshape(len(batch), -1).astype(np.float32, copy=False)
    if not np.isfinite(embeddings).all():
        raise ModelError(f"the {role} model returned NaN or infinite values")
    return embeddings


def encode_chips(
    networks: NetworkCache, role: Role, chips: Chips, field: Floats | None = None
) -> Floats:
    """Return the L2-normalized templates of `chips`, first warping them by `field` if given."""
    return l2_normalize(compute_embeddings(networks, role, chips, field))


def predict_tilt(networks: NetworkCache, role: Role, chips: Chips) -> list[Floats]:
    """Return each chip's coarse tilt field in chip pixels, averaged over a horizontal flip."""
    batch = _build_batch(networks, role, chips)
    outputs = networks[role](np.concatenate([batch, batch[:, :, ::-1]]))[0].transpose(0, 2, 3, 1)
    original, mirrored = np.split(outputs, 2)
    fields = (original + mirrored[:, :, ::-1] * (-1, 1)) / 2 * (len(chips[0]) / batch.shape[1])
    return [np.ascontiguousarray(field, np.float32) for field in fields]


def predict_quality(networks: NetworkCache, chips: Chips) -> list[tuple[float, float]]:
    """Return each face's overall quality and approximate RMS tilt."""
    outputs = networks[Role.FACE_QUALITY](_build_batch(networks, Role.FACE_QUALITY, chips))[0]
    return [(overall, turbulence) for overall, turbulence in outputs.tolist()]


def predict_logits(networks: NetworkCache, role: Role, chips: Chips) -> list[float]:
    """Return the output of the binary classifier `role` for each of `chips`."""
    logits: list[float] = networks[role](_build_batch(networks, role, chips))[0].ravel().tolist()
    return logits
