"""Jobs that use only the worker's models, and neither the store nor the index."""

from collections.abc import Sequence
from importlib.metadata import version

from standoff.v1 import standoff_pb2 as pb
from standoff_models.arrays import Floats
from standoff_models.detection.people import Crop
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role
from standoff_models.runtime.devices import CUDA
from standoff_server.workers.context import WorkerContext


def get_template_dimension(worker: WorkerContext, modality: Modality) -> int:
    return worker.pipeline.get_template_dimension(modality)


def encode_stored_crops(
    worker: WorkerContext, modality: Modality, space_name: str, crops: Sequence[bytes]
) -> list[Floats]:
    """Return the template of each serialized crop in the space `space_name`."""
    return [
        worker.pipeline.encode_stored_crop(modality, space_name, Crop.from_bytes(crop))
        for crop in crops
    ]


def describe_models(worker: WorkerContext) -> pb.GetInfoResponse:
    """Describe the loaded networks, template spaces and calibrations."""
    pipeline, registry = worker.pipeline, worker.pipeline.registry
    return pb.GetInfoResponse(
        version=version("standoff"),
        device="cuda" if pipeline.networks[Role.FACE_ENCODER].provider == CUDA else "cpu",
        models=[
            pb.ModelInfo(
                role=role.value,
                file=registry.entries[role].model.file,
                provider=network.provider,
                precision=network.precision,
            )
            for role, network in pipeline.networks.loaded.items()
        ],
        spaces={modality: registry.get_search_space(modality) for modality in Modality},
        calibrations={
            modality: calibration.source for modality, calibration in registry.calibrations.items()
        },
        disabled_models={str(role): loss for role, loss in registry.disabled_models.items()},
        rate_bases={modality: pipeline.describe_rate_basis(modality) for modality in Modality},
        stale_calibrations={
            str(modality): reason for modality, reason in registry.stale_calibrations.items()
        },
    )
