"""Muon (Jordan et al., 2024), which trains small networks in far fewer steps than Adam."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_WEIGHT_DECAY = 0.05


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Approximately orthogonalize `matrix` with five Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    x: Tensor = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


class _Float32Muon(torch.optim.Optimizer):
    """Muon for CPUs. torch's own uses bfloat16, which most of them emulate 100 times slower."""

    def __init__(self, matrices: Iterable[Tensor], learning_rate: float) -> None:
        super().__init__(matrices, {"lr": learning_rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                momentum = self.state[matrix].setdefault("momentum_buffer", matrix * 0)
                momentum.lerp_(matrix.grad, 0.05)
                update = _orthogonalize_matrix(matrix.grad.lerp(momentum, 0.95))
                matrix.mul_(1 - _WEIGHT_DECAY * group["lr"])
                matrix.sub_(update, alpha=0.2 * group["lr"] * max(matrix.shape) ** 0.5)


def create_muon_optimizers(model: nn.Module, learning_rate: float) -> list[torch.optim.Optimizer]:
    """Create Muon for the parameters named `matrix`, and Adam for all others."""
    matrices = [
        parameter for name, parameter in model.named_parameters() if name.endswith("matrix")
    ]
    other_parameters = [
        parameter for name, parameter in model.named_parameters() if not name.endswith("matrix")
    ]
    muon = (
        torch.optim.Muon(matrices, learning_rate, _WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
        if matrices[0].is_cuda
        else _Float32Muon(matrices, learning_rate)
    )
    return [muon, torch.optim.Adam(other_parameters, learning_rate)]
