"""Compare SOAP with Adam for fine-tuning the face encoder, on the same simulated examples."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks import common
from standoff_models.packs.roles import Role
from standoff_models.training.data.face_synthesis import FaceMixer
from standoff_models.training.data.pairs import make_surveillance_pair
from standoff_models.training.data.portraits import read_sharp_portraits
from standoff_models.training.job import TrainingJob
from standoff_models.training.optim.loop import TrainingBudget, fit_model
from standoff_models.training.optim.soap import Soap
from standoff_models.training.recipes import distillation
from standoff_models.training.tensors import chips_to_tensor

# The optimizer of the dense kernels, and its peak learning rate.
CANDIDATES = ((Soap, 1.5e-3), *((torch.optim.Adam, rate) for rate in (5e-4, 1.5e-3, 4.5e-3)))
BATCH_SIZE = 16
VALIDATION_STRIDE = 5  # One photo in this many is held out.
VALIDATION_COUNT = 288


def simulate_examples(job, portraits, count):
    """Return the templates and degraded chips of `count` examples spliced from `portraits`."""
    face_mixer, detector = FaceMixer(portraits), job.load_network(Role.FACE_DETECTOR)
    replay_buffer = distillation.ReplayBuffer(
        job,
        face_mixer.sample_portrait,
        lambda rng, face: (make_surveillance_pair(rng, face, face_mixer, detector).degraded,),
    )
    for step in range(count):
        replay_buffer.advance_to(step)
        if len(replay_buffer.get_examples()[0]) >= count:
            break
    return replay_buffer.get_examples(count)


def compute_cosines(student, templates, chips):
    return functional.cosine_similarity(student(chips_to_tensor(chips))[-1], templates)


@torch.no_grad()
def evaluate_student(student, examples):
    batches = zip(*(field.split(BATCH_SIZE) for field in examples), strict=True)
    return torch.cat([compute_cosines(student, *batch) for batch in batches])


def train_student(job, examples, optimizer_class, learning_rate, steps):
    student = job.load_trainable(Role.FACE_ENCODER, distillation.ALL_CONVOLUTIONS)
    default, other = distillation.create_student_optimizers(student)
    optimizer = optimizer_class(default.param_groups[0]["params"], learning_rate)

    def compute_loss(step):
        rows = torch.randint(len(examples[0]), (BATCH_SIZE,))
        return 1 - compute_cosines(student, *(field[rows] for field in examples)).mean()

    checkpoint_path = job.get_checkpoint_path(f"{optimizer_class.__name__}-{learning_rate:.1e}")
    fit_model(student, [optimizer, other], compute_loss, TrainingBudget(steps), checkpoint_path)
    return student


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of portraits")
    parser.add_argument("--steps", type=int, default=80)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        job = TrainingJob(Path(directory), (), common.MODELS_DIRECTORY)
        portraits = read_sharp_portraits(job, [args.photos])
        validation = simulate_examples(job, portraits[::VALIDATION_STRIDE], VALIDATION_COUNT)
        del portraits[::VALIDATION_STRIDE]
        training = simulate_examples(job, portraits, args.steps * BATCH_SIZE)
        initial = evaluate_student(job.load_trainable(Role.FACE_ENCODER), validation)
        print(f"Held-out cosine before training: {initial.mean():.3f}")
        common.print_header("Optimizer", "Learning rate", "Cosine gain", "Standard error", "CPU s")
        for optimizer_class, learning_rate in CANDIDATES:
            start_time = time.process_time()
            student = train_student(job, training, optimizer_class, learning_rate, args.steps)
            seconds = time.process_time() - start_time
            gains = evaluate_student(student, validation) - initial
            figures = (learning_rate, gains.mean(), gains.std() / len(gains) ** 0.5)
            common.print_row(optimizer_class.__name__, *(f"{x:.4f}" for x in figures), seconds)


if __name__ == "__main__":
    main()
