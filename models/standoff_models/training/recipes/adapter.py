"""Training of the long-range adapter, which maps degraded faces into the frozen gallery space.

Three networks are trained jointly, in inference order: the tilt predictor, whose field unwarps the
chip; a restorer; and the encoder with every convolution trainable. The target is the template of
the undistorted photo, which requires thousands of faces but no identity labels. Each network is
warm-started from the deployed one, unless the job disables that.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from standoff_models.arrays import Floats, Pixels
from standoff_models.packs.roles import Role
from standoff_models.simulation.canvas import Portrait
from standoff_models.training import export
from standoff_models.training.data.face_synthesis import FaceMixer
from standoff_models.training.data.pairs import make_surveillance_pair
from standoff_models.training.data.portraits import read_sharp_portraits
from standoff_models.training.job import TrainingJob
from standoff_models.training.networks import unwarping
from standoff_models.training.networks.compact import (
    CompactEncoder,
    Restorer,
    TiltPredictor,
    standardize_grayscale,
)
from standoff_models.training.networks.output_map import finalize_deltas
from standoff_models.training.networks.warm_start import warm_start_adapter, warm_start_network
from standoff_models.training.optim.loop import TrainingBudget, fit_model
from standoff_models.training.optim.muon import create_muon_optimizers
from standoff_models.training.recipes.distillation import (
    ALL_CONVOLUTIONS,
    FRONT_LEARNING_RATE,
    ReplayBuffer,
    create_student_optimizers,
)
from standoff_models.training.recipes.tilt_losses import compute_face_field_error
from standoff_models.training.tensors import (
    DEVICE,
    autocast_bfloat16,
    chips_to_tensor,
    tensor_to_chips,
)

# The ground-truth field and the sharp chip give denser supervision than a template does.
_FIELD_LOSS_WEIGHT, _PIXEL_LOSS_WEIGHT = 0.25, 0.3
_OUTPUT_MAP_EXAMPLE_COUNT = 2400
_RANGE_EXAMPLE_COUNT = 128


def train_adapter(job: TrainingJob, directories: Sequence[Path], budget: TrainingBudget) -> None:
    """Train the face tilt predictor and the face adapter jointly, and add both to the pack."""
    torch.manual_seed(0)
    face_mixer, detector = (
        FaceMixer(read_sharp_portraits(job, directories)),
        job.load_network(Role.FACE_DETECTOR),
    )

    def simulate_view(rng: np.random.Generator, face: Portrait) -> tuple[Pixels, Pixels, Floats]:
        pair = make_surveillance_pair(rng, face, face_mixer, detector)
        return pair.degraded, pair.sharp, pair.field

    replay_buffer = ReplayBuffer(job, face_mixer.sample_portrait, simulate_view)
    predictor, restorer = TiltPredictor(CompactEncoder(), CompactEncoder.widths), Restorer()
    front_networks = nn.ModuleList([predictor, restorer])
    front_networks.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    student = job.load_trainable(Role.FACE_ENCODER, ALL_CONVOLUTIONS)
    if job.warm_start:
        initial_images = replay_buffer.simulate_warm_start_images()
        warm_start_network(predictor, job.registry, Role.FACE_TILT, initial_images)
        warm_start_adapter(restorer, student, job.registry, Role.FACE_ADAPTER, initial_images)

    def run_stages(images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the tilt fields, unwarped chips, restored chips and embeddings."""
        with autocast_bfloat16():
            field = predictor(images).float()
        unwarped = unwarping.unwarp_images(images, field).contiguous(
            memory_format=torch.channels_last
        )
        with autocast_bfloat16():
            restored = restorer(unwarped)
            return field, unwarped, restored, student(restored)[-1].float()

    def compute_loss(step: int) -> Tensor:
        templates, chips, sharp_chips, fields = replay_buffer.sample_batch(step)
        if step % 2:
            chips, sharp_chips, fields = chips.flip(2), sharp_chips.flip(2), fields.flip(2)
            fields[..., 0] *= -1
        predicted, _, restored, outputs = run_stages(chips_to_tensor(chips))
        sharp = unwarping.unwarp_images(chips_to_tensor(sharp_chips), predicted.detach())
        return (
            replay_buffer.compute_identity_loss(outputs, templates)
            + _FIELD_LOSS_WEIGHT * compute_face_field_error(predicted, fields).sqrt().mean()
            + _PIXEL_LOSS_WEIGHT
            * (standardize_grayscale(restored) - standardize_grayscale(sharp)).abs().mean()
        )

    optimizers = [
        *create_muon_optimizers(front_networks, FRONT_LEARNING_RATE),
        *create_student_optimizers(student),
    ]
    model = nn.ModuleList([front_networks, student])
    checkpoint_path = job.get_checkpoint_path(Role.FACE_ADAPTER)
    replay_buffer.advance_to(fit_model(model, optimizers, compute_loss, budget, checkpoint_path))

    templates, chips, *_ = replay_buffer.get_examples(_OUTPUT_MAP_EXAMPLE_COUNT)
    with torch.no_grad():
        adapted = torch.cat([run_stages(chips_to_tensor(batch))[-1] for batch in chips.split(32)])
        unwarped = tensor_to_chips(run_stages(chips_to_tensor(chips[:_RANGE_EXAMPLE_COUNT]))[1])
    warped = chips[:_RANGE_EXAMPLE_COUNT].cpu().numpy()
    deltas = finalize_deltas(student, adapted.cpu().numpy(), templates.cpu().numpy())
    export.add_network(job.output_directory, Role.FACE_TILT, predictor, warped)
    export.add_adapter(job, Role.FACE_ADAPTER, deltas, restorer, unwarped)
    export.add_int8_ranges(job.output_directory, Role.FACE_TILT, warped, job.load_output_registry())
    export.add_int8_ranges(
        job.output_directory, Role.FACE_ADAPTER, unwarped, job.load_output_registry()
    )
