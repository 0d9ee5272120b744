"""The attention head and memory bank of Nikhal & Riggan (2023), and encoders that use them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from standoff_models.runtime.resnet import STAGE_WIDTHS
from standoff_models.training.networks.onnx_module import OnnxModule

_ATTENTION_WIDTH = 512
_TEMPERATURE = 0.1
_STRIPE_COUNT = 8
_STRIPE_WIDTH = 128
# SFace's last 14x14 feature map, which corresponds to ResNet-50's stage 3.
_FACE_FEATURE_DEPTH = 0.82
_FACE_HEAD_WEIGHT = 0.35


class AttentionHead(nn.Module):
    """Self-attention with tanh 1x1 projections, and a residual connection from the value."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.project = nn.Conv2d(channels, 3 * _ATTENTION_WIDTH, 1)

    def forward(self, features: Tensor) -> Tensor:
        query, key, value = torch.tanh(self.project(self.norm(features))).flatten(2).chunk(3, dim=1)
        attention = (query.transpose(1, 2) @ key / _ATTENTION_WIDTH**0.5).softmax(dim=2)
        attended = value + value @ attention.transpose(1, 2)
        return torch.unflatten(attended, 2, features.shape[2:])


class MemoryBank(nn.Module):
    """One center per identity, randomly initialized and updated as a moving average."""

    centres: Tensor  # This spelling is a checkpoint key.

    def __init__(self, class_count: int, embedding_size: int) -> None:
        super().__init__()
        self.register_buffer(
            "centres", functional.normalize(torch.randn(class_count, embedding_size))
        )

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy of `embeddings` against the centers, then update the centers."""
        embeddings = functional.normalize(embeddings.float())
        loss = functional.cross_entropy(embeddings @ self.centres.T / _TEMPERATURE, labels)
        updated = self.centres.index_add(0, labels, embeddings.detach(), alpha=0.25)
        self.centres = functional.normalize(updated)
        return loss


def _pool_stripes(features: Tensor) -> Tensor:
    """Pool `features` into horizontal stripes, as (N, stripes, channels).

    Central columns have the highest weight, because the person is centered in the crop.
    """
    x_coordinates = torch.linspace(-1, 1, 2 * features.shape[3] + 1, device=features.device)[1::2]
    weights = torch.exp(-((x_coordinates / 0.6) ** 2))
    rows = (features.float() * (weights / weights.sum())).sum(dim=3)
    return torch.unflatten(rows, 2, (_STRIPE_COUNT, -1)).mean(dim=3).transpose(1, 2)


class BodyAttentionEncoder(nn.Module):
    """Stripe-pooled features of the attention head and, as a residual path, of all three stages.

    With a few dozen identities, a learned head alone overfits. The early stages retain color and
    texture, so the final linear layer only has to suppress within-class variation.
    """

    mean: Tensor
    reduce: Tensor
    whiten: Tensor

    def __init__(self, backbone: OnnxModule) -> None:
        super().__init__()
        self.backbone, self.head = backbone, AttentionHead(STAGE_WIDTHS[-1])
        self.widths = [*STAGE_WIDTHS, _ATTENTION_WIDTH]
        self.embedding_size = _STRIPE_COUNT * _ATTENTION_WIDTH
        self.register_buffer("mean", torch.zeros(_STRIPE_COUNT, sum(self.widths)))
        self.register_buffer("reduce", torch.eye(sum(self.widths), _STRIPE_WIDTH))
        self.register_buffer("whiten", torch.eye(_STRIPE_COUNT * _STRIPE_WIDTH))

    def embed_for_training(self, images: Tensor) -> Tensor:
        """Return the attention head's embedding, to which the training loss applies."""
        return _pool_stripes(self.head(self.backbone(images)[-1])).flatten(1)

    def extract_descriptors(self, images: Tensor) -> Tensor:
        """Return the L2-normalized stripe features of each stage and of the head, concatenated."""
        stages = self.backbone(images)
        parts = [
            *((_pool_stripes(stage) + 1e-4).sqrt() for stage in stages),
            _pool_stripes(self.head(stages[-1])),
        ]
        return torch.cat([functional.normalize(part, dim=2) for part in parts], dim=2)

    def fit_metric(self, descriptors: Tensor, labels: Tensor) -> None:
        """Fit a PCA shared by the stripes, then within-class covariance normalization."""
        self.mean = descriptors.mean(dim=0)
        centered = descriptors - self.mean
        parts = centered.split(self.widths, dim=2)
        gains = torch.cat(
            [(1 / part.square().sum(2).mean().sqrt()).expand(part.shape[2]) for part in parts]
        )
        gains[-_ATTENTION_WIDTH:] *= 0.5
        rows = (centered * gains).flatten(0, 1)
        self.reduce = gains[:, None] * torch.linalg.eigh(rows.T @ rows)[1][:, -_STRIPE_WIDTH:]
        reduced = (centered @ self.reduce).flatten(1)
        membership = functional.one_hot(labels).float()
        residuals = reduced - membership @ (
            membership.T @ reduced / membership.sum(0).clamp(min=1)[:, None]
        )
        variances, eigenvectors = torch.linalg.eigh(residuals.T @ residuals / len(residuals))
        ridge = 0.6 * variances.sum() / min(len(variances), len(residuals)) + 1e-9
        self.whiten = eigenvectors * (ridge / (variances.clamp(min=0) + ridge)).sqrt()

    def forward(self, images: Tensor) -> Tensor:
        reduced = (self.extract_descriptors(images) - self.mean) @ self.reduce
        return reduced.flatten(1) @ self.whiten


class FaceAttentionEncoder(nn.Module):
    """Concatenates the frozen face template with an attention head's mid-level embedding."""

    def __init__(self, backbone: OnnxModule, example: Tensor) -> None:
        super().__init__()
        self.backbone, self.embedding_size = backbone, 128
        self.head = AttentionHead(self._select_features(backbone(example)).shape[1])
        self.reduce = nn.Sequential(
            nn.AvgPool2d(2),
            nn.Conv2d(_ATTENTION_WIDTH, 32, 1),
            nn.Flatten(),
            nn.LazyLinear(self.embedding_size),
            nn.BatchNorm1d(self.embedding_size, affine=False),
        )
        self.to(example.device).eval().embed_for_training(example)  # Initializes the lazy layer.

    @staticmethod
    def _select_features(outputs: list[Tensor]) -> Tensor:
        return outputs[int(_FACE_FEATURE_DEPTH * (len(outputs) - 1))]

    def _embed_activations(self, outputs: list[Tensor]) -> Tensor:
        return functional.normalize(self.reduce(self.head(self._select_features(outputs))))

    def embed_for_training(self, images: Tensor) -> Tensor:
        """Return the attention head's embedding, to which the training loss applies."""
        return self._embed_activations(self.backbone(images))

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.backbone(images)
        parts = [
            functional.normalize(outputs[-1]),
            _FACE_HEAD_WEIGHT * self._embed_activations(outputs),
        ]
        return torch.cat(parts, dim=1)
