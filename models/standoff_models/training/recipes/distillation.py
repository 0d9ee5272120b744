"""Distillation of the frozen encoder's templates into a probe encoder, on non-repeating faces.

A network trained for long on a few thousand identities memorizes them. Each example is therefore a
newly synthesized face, whose target template the frozen encoder computes on demand.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from standoff_models.packs.roles import Role
from standoff_models.runtime.devices import get_core_count
from standoff_models.simulation.canvas import Portrait
from standoff_models.training.data.pairs import align_pristine_chip
from standoff_models.training.job import TrainingJob
from standoff_models.training.networks.onnx_module import OnnxModule
from standoff_models.training.optim.soap import Soap
from standoff_models.training.tensors import DEVICE, autocast_bfloat16, chips_to_tensor

PortraitSampler = Callable[[np.random.Generator], Portrait]
ViewSimulator = Callable[[np.random.Generator, Portrait], tuple[NDArray[Any], ...]]
ALL_CONVOLUTIONS = 99
_ON_GPU = DEVICE.type == "cuda"
# Synthesizing a face and encoding its target cost more than simulating a view, so views share them.
_VIEWS_PER_FACE = 3
# A GPU consumes examples faster than the simulator generates them, so batches reuse examples.
_BATCH_SIZE, _NEW_FACES_PER_STEP, _BUFFER_STEP_COUNT = (384, 16, 768) if _ON_GPU else (24, 4, 384)
_WARM_START_STEP_COUNT = 6
_SOAP_LEARNING_RATE, _ADAM_LEARNING_RATE = 1.5e-3, 8e-4
# For the networks before the encoder. On CPU, few noisy steps at a high rate would degrade them.
FRONT_LEARNING_RATE = 3e-3 if _ON_GPU else 4e-4
# The weight of the InfoNCE term, and the inverse temperature of its cosine logits.
_CONTRASTIVE_WEIGHT, _LOGIT_SCALE = 0.05, 20
# More similar faces share most spliced regions, and are excluded from the negatives.
_MAX_NEGATIVE_SIMILARITY = 0.6


class _SimulatedDataset(Dataset[list[Tensor]]):
    """The new examples of each step: the pristine chips, then each field of their views."""

    def __init__(self, sample_portrait: PortraitSampler, simulate_view: ViewSimulator) -> None:
        self._sample_portrait, self._simulate_view = sample_portrait, simulate_view

    def __getitem__(self, step: int) -> list[Tensor]:
        rng = np.random.default_rng(step)
        portraits = [self._sample_portrait(rng) for _ in range(_NEW_FACES_PER_STEP)]
        views = [
            self._simulate_view(rng, portrait)
            for portrait in portraits
            for _ in range(_VIEWS_PER_FACE)
        ]
        fields = [[*map(align_pristine_chip, portraits)], *zip(*views, strict=True)]
        return [torch.from_numpy(np.array(field)) for field in fields]


class ReplayBuffer:
    """A ring buffer of recent examples: a teacher template, and one simulated view of its face.

    Its contents depend only on the step, so a resumed run samples the same batches.
    """

    def __init__(
        self, job: TrainingJob, sample_portrait: PortraitSampler, simulate_view: ViewSimulator
    ) -> None:
        # On CPU, the serving runtime is four times as fast as torch.
        self._teacher = (job.load_trainable if _ON_GPU else job.load_network)(Role.FACE_ENCODER)
        self._dataset = _SimulatedDataset(sample_portrait, simulate_view)
        self._batches: Iterator[list[Tensor]] | None = None
        self._buffers: list[Tensor] = []
        self._next_step = 0

    def _start_loader(self, step: int) -> Iterator[list[Tensor]]:
        # On CPU, the network uses every core.
        worker_count = max(1, get_core_count() - 1) if _ON_GPU else 0
        if worker_count:
            cv2.setNumThreads(1)  # OpenCV's thread pool does not survive a fork.
        loader = DataLoader(
            self._dataset,
            batch_size=None,
            sampler=itertools.count(step),
            num_workers=worker_count,
            pin_memory=_ON_GPU,
            multiprocessing_context="fork" if worker_count else None,
            generator=torch.Generator(),  # Leave the global RNG as `fit_model` seeded it.
        )
        return iter(loader)

    @torch.no_grad()
    def _encode_targets(self, chips: Tensor) -> Tensor:
        """Return the teacher's templates of `chips`, averaged over a horizontal flip."""
        with_mirrored = torch.cat([chips, chips.flip(2)])
        if isinstance(self._teacher, OnnxModule):
            with autocast_bfloat16():
                outputs = self._teacher(chips_to_tensor(with_mirrored))[-1]
        else:
            outputs = torch.from_numpy(self._teacher(with_mirrored.numpy())[0])
        original, mirrored = functional.normalize(outputs.float()).chunk(2)
        return functional.normalize(original + mirrored)

    def advance_to(self, step: int) -> None:
        """Generate the examples of every step up to `step`, overwriting the oldest."""
        if self._batches is None or step - self._next_step >= _BUFFER_STEP_COUNT:
            self._next_step = max(0, step + 1 - _BUFFER_STEP_COUNT)
            self._batches = self._start_loader(self._next_step)
        while self._next_step <= step:
            pristine, *fields = (item.to(DEVICE, non_blocking=True) for item in next(self._batches))
            fields.insert(0, self._encode_targets(pristine).repeat_interleave(_VIEWS_PER_FACE, 0))
            self._buffers = self._buffers or [
                field.new_empty(_BUFFER_STEP_COUNT, *field.shape) for field in fields
            ]
            for buffer, field in zip(self._buffers, fields, strict=True):
                buffer[self._next_step % _BUFFER_STEP_COUNT] = field
            self._next_step += 1

    def simulate_warm_start_images(self) -> Tensor:
        """Return the first steps' views, which give a warm start its batch norm statistics."""
        chips = [self._dataset[step][1] for step in range(_WARM_START_STEP_COUNT)]
        return chips_to_tensor(torch.cat(chips))

    def get_examples(self, max_count: int | None = None) -> list[Tensor]:
        """Return up to `max_count` buffered examples, as one tensor per field."""
        return [field[: self._next_step].flatten(0, 1)[:max_count] for field in self._buffers]

    def sample_batch(self, step: int) -> list[Tensor]:
        """Add new examples, then sample a batch: the templates, followed by the other fields.

        Each template is also a valid target for the horizontally flipped chip.
        """
        self.advance_to(step)
        examples = self.get_examples()
        rows = torch.randint(len(examples[0]), (_BATCH_SIZE,), device=DEVICE)
        return [field[rows] for field in examples]

    def compute_identity_loss(self, outputs: Tensor, templates: Tensor) -> Tensor:
        """Return the cosine loss to `templates`, plus InfoNCE against the buffered templates."""
        probes, gallery = functional.normalize(outputs.float()), self.get_examples()[0]
        positives = (probes * templates).sum(dim=1, keepdim=True)
        negatives = (probes @ gallery.T).masked_fill(
            templates @ gallery.T > _MAX_NEGATIVE_SIMILARITY, -1
        )
        logits = _LOGIT_SCALE * torch.cat([positives, negatives], dim=1)
        contrastive_loss = -logits.log_softmax(dim=1)[:, 0]
        return 1 - positives.mean() + _CONTRASTIVE_WEIGHT * contrastive_loss.mean()


def create_student_optimizers(student: OnnxModule) -> list[torch.optim.Optimizer]:
    """Create SOAP for kernels with more than 3 input channels, and Adam for other parameters."""
    dense_kernels: list[Tensor] = []
    other_parameters: list[Tensor] = []
    for parameter in student.parameters():
        is_dense_kernel = parameter.ndim == 4 and parameter.shape[1] > 3
        (dense_kernels if is_dense_kernel else other_parameters).append(parameter)
    return [
        Soap(dense_kernels, _SOAP_LEARNING_RATE),
        torch.optim.Adam(other_parameters, _ADAM_LEARNING_RATE),
    ]
