"""Export of trained networks to a pack, with each ONNX file verified against torch."""

import copy
import logging
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from standoff_models.arrays import Floats, Pixels
from standoff_models.errors import ModelError
from standoff_models.packs.manifest import (
    INT8_RULE,
    FileSpec,
    ModelSpec,
    Preprocessing,
    add_to_pack,
)
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.runtime import graphs
from standoff_models.runtime.devices import ORT_CPU
from standoff_models.runtime.preparing import build_float_graph, build_serving_graph, read_graph
from standoff_models.runtime.sessions import Network
from standoff_models.training.activation_ranges import measure_activation_ranges
from standoff_models.training.job import TrainingJob
from standoff_models.training.tensors import chips_to_tensor

LICENSE = "Apache-2.0 for the network; the terms of its training photos apply"
_MAX_RELATIVE_ERROR = 2e-3


def _verify_export(
    model: onnx.ModelProto, module: nn.Module, chips: Pixels, preprocessing: Preprocessing
) -> None:
    """Raise ModelError if the outputs of the ONNX `model` and the torch `module` differ."""
    graph = build_serving_graph(copy.deepcopy(model), preprocessing, [1, *chips.shape[1:]])
    actual = Network(graph, ORT_CPU)(chips[:4])[0]
    with torch.no_grad():
        expected: Floats = module(chips_to_tensor(chips[:4]).cpu()).numpy()
    relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not relative_error < _MAX_RELATIVE_ERROR:
        raise ModelError(
            f"ONNX export differs from torch: relative error must be < {_MAX_RELATIVE_ERROR}, "
            f"got {relative_error:.1e}"
        )


def write_onnx(module: nn.Module, chips: Pixels, path: Path) -> FileSpec:
    """Export `module`, which takes RGB 0-255 batches shaped like `chips`, to `path`."""
    # GPU rounding errors would exceed `_MAX_RELATIVE_ERROR`.
    module = copy.deepcopy(module).cpu().eval()
    path.parent.mkdir(parents=True, exist_ok=True)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (chips_to_tensor(chips[:2]).cpu().contiguous(),),
            dynamic_shapes=[{0: "batch"}],
            opset_version=graphs.OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    _fold_constants(model)
    graph = model.graph
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        proto.ClearField("metadata_props")  # Holds stack traces with local paths.
    onnx.save(model, path)
    _verify_export(read_graph(path), module, chips, Preprocessing())
    return FileSpec.from_path(path)


def _fold_constants(model: onnx.ModelProto) -> None:
    """Fold constant subgraphs and batch norms into the weights, in place.

    The exporter leaves arithmetic on large weights in the graph, which prevents int8 quantization.
    """
    from onnxscript import optimizer

    model.CopyFrom(optimizer.optimize(model, input_size_limit=2**30, output_size_limit=2**30))
    graphs.fold_batch_norm(model)


def write_arrays(arrays: graphs.Weights, path: Path) -> FileSpec:
    """Write `arrays` to a compressed .npz file, and return its manifest record."""
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, allow_pickle=False, **arrays)
    return FileSpec.from_path(path)


def copy_model_files(model: ModelSpec, source: Path, destination: Path) -> None:
    """Copy the files of `model`, except a hub's, from the pack `source` to `destination`."""
    if source.resolve() == destination.resolve():
        return
    for file in (None if model.hub else model, model.int8_ranges, model.front, model.crowds):
        if file:
            shutil.copyfile(file.resolve_path(source), destination / file.file)


def add_int8_ranges(
    pack_directory: Path, role: Role, chips: Pixels, registry: ModelRegistry
) -> None:
    """Measure the activation ranges of the `role` model on `chips`, and add them to the pack."""
    preprocessing = registry.entries[role.base_role or role].model.preprocessing
    ranges = measure_activation_ranges(build_float_graph(registry, role), preprocessing, chips)
    file = write_arrays(ranges, pack_directory / f"{role}-int8.npz")
    entry = registry.entries[role]
    copy_model_files(
        entry.model.model_copy(update={"int8_ranges": None}), entry.directory, pack_directory
    )
    changes = {"int8_ranges": file, "int8_rule": INT8_RULE}
    add_to_pack(pack_directory, [entry.model.model_copy(update=changes)])


def add_network(
    pack_directory: Path, role: Role, module: nn.Module, chips: Pixels, space: str | None = None
) -> None:
    """Export `module` as a complete float network, and add it to the pack."""
    file = write_onnx(module, chips, pack_directory / f"{role}.onnx")
    preprocessing = Preprocessing(height=chips.shape[1], width=chips.shape[2])
    model = ModelSpec(
        **file.model_dump(),
        role=role,
        licence=LICENSE,
        space=space,
        preprocessing=preprocessing,
        batched=True,
    )
    add_to_pack(pack_directory, [model])


def add_adapter(
    job: TrainingJob, role: Role, deltas: graphs.Weights, front: nn.Module | None, chips: Pixels
) -> None:
    """Add weight `deltas` for a base model to the pack, with an optional `front` network."""
    directory, base_role = job.output_directory, role.base_role
    model = ModelSpec(
        **write_arrays(deltas, directory / f"{role}.npz").model_dump(),
        role=role,
        licence=LICENSE,
        space=job.registry.get_space(base_role) if base_role is Role.FACE_ENCODER else None,
        front=write_onnx(front, chips, directory / f"{role}-front.onnx") if front else None,
    )
    add_to_pack(directory, [model])
