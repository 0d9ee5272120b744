"""A reproducible stream of training pairs, generated from directories of pristine photos."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from standoff_models.packs.roles import Role
from standoff_models.runtime.devices import get_core_count
from standoff_models.runtime.sessions import Network
from standoff_models.simulation.canvas import Portrait
from standoff_models.training.data.pairs import (
    DegradedPair,
    make_degraded_pair,
    synthesize_portrait,
)
from standoff_models.training.data.portraits import read_portraits
from standoff_models.training.job import TrainingJob
from standoff_models.training.optim.loop import TrainingBudget

_EXECUTOR = ThreadPoolExecutor(get_core_count())
_MAX_PORTRAIT_COUNT = 12_000


def generate_samples[T](
    make_sample: Callable[[np.random.Generator], T], seed: int, count: int
) -> list[T]:
    """Generate `count` samples in parallel, each with its own RNG for determinism."""
    return list(
        _EXECUTOR.map(lambda index: make_sample(np.random.default_rng([seed, index])), range(count))
    )


class PairStream:
    """Synthesized portraits, with a new random degradation each time one is sampled."""

    def __init__(self, sources: Sequence[Portrait], detector: Network, portrait_count: int) -> None:
        self.detector = detector
        sources = [*sources, *(source.flip_horizontal() for source in sources)]
        self.portraits = generate_samples(
            lambda rng: synthesize_portrait(rng, sources, detector), 0, portrait_count
        )

    @classmethod
    def from_directories(
        cls, job: TrainingJob, directories: Sequence[Path], budget: TrainingBudget
    ) -> PairStream:
        """Synthesize a number of portraits proportional to `budget` from `directories`."""
        detector = job.load_network(Role.FACE_DETECTOR)
        portrait_count = min(budget.steps * 2, budget.seconds * 8, _MAX_PORTRAIT_COUNT)
        return cls(read_portraits(directories, detector), detector, max(8, int(portrait_count)))

    def sample_batch(self, step: int, batch_size: int) -> tuple[list[int], list[DegradedPair]]:
        """Return the portrait indices and the training pairs for `step`."""

        def sample_pair(rng: np.random.Generator) -> tuple[int, DegradedPair]:
            index = int(rng.integers(len(self.portraits)))
            return index, make_degraded_pair(rng, self.portraits[index], self.detector)

        samples = generate_samples(sample_pair, step + 1, batch_size)
        return [index for index, _ in samples], [pair for _, pair in samples]
