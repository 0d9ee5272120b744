"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each matrix's gradient covariance."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_BETA1, _BETA2 = 0.9, 0.99
# An eigendecomposition costs several GPU steps, and the basis stabilizes during training.
_EARLY_REFRESH_STEPS, _REFRESH_INTERVAL = (1, 3, 7, 15, 31, 63), 120


def _compute_eigenbasis(second_moments: Tensor) -> Tensor:
    ridge = torch.eye(len(second_moments), device=second_moments.device) * 1e-6
    eigenvectors: Tensor = torch.linalg.eigh(
        second_moments / (second_moments.trace() + 1e-30) + ridge
    )[1]
    return eigenvectors


class Soap(torch.optim.Optimizer):
    """SOAP for convolution kernels, each flattened to one matrix row per output channel."""

    def __init__(self, kernels: Iterable[Tensor], learning_rate: float) -> None:
        super().__init__(kernels, {"lr": learning_rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for kernel in group["params"]:
                update = self._compute_update(self.state[kernel], kernel.grad.flatten(1))
                kernel.sub_(update.view_as(kernel), alpha=group["lr"])

    @staticmethod
    def _compute_update(state: dict[str, Any], gradient: Tensor) -> Tensor:
        """Update `state` with `gradient`, and return the preconditioned update."""
        step = state["step"] = state.get("step", 0) + 1
        if step == 1:
            state["mean"], state["square"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
            state["rows"], state["columns"] = 0, 0
        if step % 2:  # Every second gradient suffices to estimate the basis.
            state["rows"] = _BETA2 * state["rows"] + gradient @ gradient.T
            state["columns"] = _BETA2 * state["columns"] + gradient.T @ gradient
        if step in _EARLY_REFRESH_STEPS or step % _REFRESH_INTERVAL == 0:
            left, right = _compute_eigenbasis(state["rows"]), _compute_eigenbasis(state["columns"])
            if step > 1:
                left_rotation, right_rotation = left.T @ state["left"], state["right"].T @ right
                state["mean"] = left_rotation @ state["mean"] @ right_rotation
                state["square"] = left_rotation.square() @ state["square"] @ right_rotation.square()
            state["left"], state["right"] = left, right
        rotated_gradient = state["left"].T @ gradient @ state["right"]
        first_moment = state["mean"].lerp_(rotated_gradient, 1 - _BETA1) / (1 - _BETA1**step)
        second_moment = state["square"].lerp_(rotated_gradient.square(), 1 - _BETA2) / (
            1 - _BETA2**step
        )
        update: Tensor = (
            state["left"] @ (first_moment / (second_moment.sqrt() + 1e-12)) @ state["right"].T
        )
        return update
