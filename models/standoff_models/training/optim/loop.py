"""The training loop shared by all recipes: learning rate schedule, progress and checkpoints."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from standoff_models.training.tensors import DEVICE

_CHECKPOINT_INTERVAL_SECONDS = 30


@dataclass(frozen=True)
class TrainingBudget:
    """Limits on a training run, which ends when either is reached."""

    steps: float = math.inf
    seconds: float = math.inf
    averaged_fraction: float = 0  # The result is the mean of the weights over this final fraction.

    def scale_limits(self, fraction: float) -> TrainingBudget:
        """Return a budget with both limits multiplied by `fraction`."""
        return replace(self, steps=self.steps * fraction, seconds=self.seconds * fraction)

    def get_progress(self, steps: int, seconds: float) -> float:
        """Return the fraction of the budget consumed after `steps` and `seconds`."""
        return max(steps / self.steps, seconds / self.seconds)


def fit_model(
    model: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    compute_loss: Callable[[int], Tensor],
    budget: TrainingBudget,
    checkpoint_path: Path,
) -> int:
    """Train `model` until `budget` is exhausted, resuming from `checkpoint_path` if it exists.

    `compute_loss` receives the step index. The learning rate warms up, holds, then decays linearly.
    torch is seeded with each step's index, so that resuming does not change the result. Return the
    index of the last step.
    """
    peak_learning_rates = [
        group["lr"] for optimizer in optimizers for group in optimizer.param_groups
    ]
    step, seconds = 0, 0.0
    average = AveragedModel(model) if budget.averaged_fraction else None
    if checkpoint_path.exists():
        state = torch.load(checkpoint_path, map_location=DEVICE)
        model.load_state_dict(state["model"])
        for optimizer, optimizer_state in zip(optimizers, state["optimisers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        if average:
            average.load_state_dict(state["average"])
        step, seconds = state["step"], state["seconds"]
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    console, name = Console(stderr=True), checkpoint_path.name.split(".")[0]
    last_save_time, losses = time.monotonic(), []
    start_time = last_save_time - seconds
    model.train()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(name, total=1)
        while (consumed_fraction := budget.get_progress(step, seconds)) < 1:
            for group, peak_learning_rate in zip(groups, peak_learning_rates, strict=True):
                group["lr"] = peak_learning_rate * min(
                    1, 0.05 + 40 * consumed_fraction, 1.4 * (1 - consumed_fraction)
                )
            torch.manual_seed(step)
            loss = compute_loss(step)
            model.zero_grad()
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            # Calling item() here would synchronize with the GPU.
            losses.append(loss.detach())
            step, seconds = step + 1, time.monotonic() - start_time
            if average and budget.get_progress(step, seconds) > 1 - budget.averaged_fraction:
                average.update_parameters(model)
            progress.update(task, completed=consumed_fraction)
            if (
                time.monotonic() - last_save_time > _CHECKPOINT_INTERVAL_SECONDS
                or budget.get_progress(step, seconds) >= 1
            ):
                optimizer_states = [optimizer.state_dict() for optimizer in optimizers]
                state = {"model": model.state_dict(), "optimisers": optimizer_states}
                if average:
                    state["average"] = average.state_dict()
                _save_checkpoint(checkpoint_path, state | {"step": step, "seconds": seconds})
                mean_loss = torch.stack(losses).mean()
                console.print(f"{name}: step {step}, {seconds:.0f} s, loss {mean_loss:.4f}")
                last_save_time, losses = time.monotonic(), []
    if average:
        model.load_state_dict(average.module.state_dict())
    model.eval()
    return step - 1


def _save_checkpoint(path: Path, state: dict[str, object]) -> None:
    """Write `state` to `path` atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".draft")
    torch.save(state, temporary_path)
    temporary_path.replace(path)
