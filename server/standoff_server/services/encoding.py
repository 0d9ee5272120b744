"""Blocking access to the models, for administration and maintenance threads."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.modalities import Modality
from standoff_models.packs.registry import ModelRegistry
from standoff_server.jobs import models as model_jobs

if TYPE_CHECKING:  # The API process must not load an inference runtime.
    from standoff_models.pipeline import Pipeline

_CROPS_PER_JOB = 8  # Jobs are not preempted, so a long one would delay requests.


class EncodingService:
    def __init__(self, model_registry: ModelRegistry, run_job: Callable[..., Any]) -> None:
        """`run_job(job, *arguments)` must run the job and return its result."""
        self.model_registry, self._run_job = model_registry, run_job
        self._dimensions: dict[Modality, int] = {}

    @classmethod
    def from_pipeline(cls, pipeline: Pipeline) -> Self:
        """Create a service that runs its jobs in this process, for a command with no workers."""
        worker = SimpleNamespace(pipeline=pipeline)  # These jobs use no other attribute.
        return cls(pipeline.registry, lambda job, *arguments: job(worker, *arguments))

    def get_template_dimension(self, modality: Modality) -> int:
        if modality not in self._dimensions:
            self._dimensions[modality] = self._run_job(model_jobs.get_template_dimension, modality)
        return self._dimensions[modality]

    def encode_crops(self, modality: Modality, space_name: str, crops: Sequence[bytes]) -> Floats:
        """Return the templates of stored `crops` in the space `space_name`, one row each."""
        templates = []
        for start in range(0, len(crops), _CROPS_PER_JOB):
            chunk = crops[start : start + _CROPS_PER_JOB]
            templates += self._run_job(model_jobs.encode_stored_crops, modality, space_name, chunk)
        return np.array(templates)
