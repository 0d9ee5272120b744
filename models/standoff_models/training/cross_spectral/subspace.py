"""The NUS method: PCA in each spectrum, CCA between them, then a whitened Fisher discriminant."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from standoff_models.arrays import Pixels
from standoff_models.modalities import Modality
from standoff_models.training.cross_spectral.coupled import add_encoder_pair
from standoff_models.training.cross_spectral.pairs import CrossSpectralPairs
from standoff_models.training.job import TrainingJob
from standoff_models.training.networks.compact import standardize_grayscale, unpack_stokes_planes
from standoff_models.training.optim.loop import TrainingBudget
from standoff_models.training.tensors import DEVICE, chips_to_tensor

_PCA_DIMENSION, _CCA_DIMENSION, _FISHER_DIMENSION = 200, 100, 64


class _Projection(nn.Module):
    """A linear map of one Stokes plane's pixels, or of visible grayscale if `plane` is None."""

    def __init__(self, plane: int | None) -> None:
        super().__init__()
        self.plane = plane
        self.linear: nn.Module = nn.Identity()

    def forward(self, chips: Tensor) -> Tensor:
        image = (
            chips if self.plane is None else unpack_stokes_planes(chips)[:, self.plane, None] * 32
        )
        pixels = functional.avg_pool2d(standardize_grayscale(image[:, :, 22:112, 17:95]), 3)
        return self.linear(pixels.flatten(1))  # type: ignore[no-any-return]

    def extract_features(self, chips: Pixels) -> Tensor:
        return torch.cat(
            [self(chips_to_tensor(chips[index : index + 64])) for index in range(0, len(chips), 64)]
        )


def _compute_whitening(centered: Tensor, component_count: int) -> Tensor:
    """Return the PCA whitening matrix for the top `component_count` components."""
    variances, eigenvectors = torch.linalg.eigh(centered.T @ centered / len(centered))
    whitening: Tensor = (
        eigenvectors[:, -component_count:]
        / (variances[-component_count:] + 1e-3 * variances.mean()).sqrt()
    )
    return whitening


def train_subspace(
    job: TrainingJob, pairs: CrossSpectralPairs, modality: Modality, budget: TrainingBudget
) -> None:
    """Fit both projections in closed form, and add them to the pack. `budget` is unused."""
    networks = [_Projection(2 if modality is Modality.POLARIMETRIC else 0), _Projection(None)]
    features = [
        network.extract_features(chips)
        for network, chips in zip(networks, (pairs.infrared, pairs.visible), strict=True)
    ]
    means = [rows.mean(dim=0) for rows in features]
    features = [rows - mean for rows, mean in zip(features, means, strict=True)]
    projections = [
        _compute_whitening(rows, min(_PCA_DIMENSION, max(2, len(rows) // 4))) for rows in features
    ]
    left, _, right = torch.linalg.svd(
        (features[0] @ projections[0]).T @ (features[1] @ projections[1])
    )
    projections = [
        projections[0] @ left[:, :_CCA_DIMENSION],
        projections[1] @ right.T[:, :_CCA_DIMENSION],
    ]

    projected = torch.cat(
        [rows @ projection for rows, projection in zip(features, projections, strict=True)]
    )
    labels = torch.from_numpy(pairs.labels).to(DEVICE).repeat(2).unique(return_inverse=True)[1]
    sums = projected.new_zeros(int(labels.max()) + 1, projected.shape[1]).index_add(
        0, labels, projected
    )
    centers = (sums / labels.bincount()[:, None])[labels]
    within_whitening = _compute_whitening(projected - centers, projected.shape[1])
    whitened_centers = centers @ within_whitening
    fisher = (
        within_whitening
        @ torch.linalg.eigh(whitened_centers.T @ whitened_centers)[1][:, -_FISHER_DIMENSION:]
    )

    for network, mean, projection in zip(networks, means, projections, strict=True):
        weight = projection @ fisher
        network.linear = linear = nn.Linear(*weight.shape)
        linear.weight.data, linear.bias.data = weight.T.contiguous(), -mean @ weight
    add_encoder_pair(job, pairs, modality, "subspace", [*networks])
