"""Clean LFW among 150 subjects, through a server whose face encoder has no calibration."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks import common, datasets, decisions
from standoff_models.imaging.directories import list_photos_by_subject
from standoff_models.packs.files import compute_sha256
from standoff_models.packs.manifest import ModelSpec, add_to_pack
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.runtime import graphs

SUBJECT_COUNT, STRANGER_COUNT = 150, 400
DIMENSION = 512


def write_derived_pack(directory):
    """Write SFace followed by a random affine map, whose cosines are on another scale."""
    registry, rng = ModelRegistry((), common.MODELS_DIRECTORY), np.random.default_rng(0)
    model = onnx.load(registry.resolve_weights(registry.entries[Role.FACE_ENCODER]))
    graphs.dequantize_weights(model)
    graph = model.graph
    for name, values in (
        ("projection", rng.normal(size=(128, DIMENSION))),
        ("offset", rng.normal(0, 10, DIMENSION)),
    ):
        graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    inputs = [graph.output.pop().name, "projection", "offset"]
    graph.node.append(onnx.helper.make_node("Gemm", inputs, ["mapped"]))
    graph.output.append(
        onnx.helper.make_tensor_value_info("mapped", onnx.TensorProto.FLOAT, [1, DIMENSION])
    )
    onnx.save(model, path := directory / "derived.onnx")
    spec = ModelSpec(
        file=path.name,
        sha256=compute_sha256(path),
        role=Role.FACE_ENCODER,
        licence="Apache-2.0",
        space="derived",
    )
    add_to_pack(directory, [spec])
    return directory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", help="the directory of LFW's people")
    parser.add_argument("--pack", type=Path, help="default: an encoder derived from SFace")
    args = parser.parse_args()
    root = datasets.split_lfw(args.lfw)
    people = list(list_photos_by_subject(root / "test").items())[:SUBJECT_COUNT]
    strangers = [paths[0] for paths in list_photos_by_subject(root / "distractors").values()]
    decisions.print_rate_header("Gallery")
    with (
        tempfile.TemporaryDirectory() as directory,
        common.start_server("--pack", args.pack or write_derived_pack(Path(directory))) as server,
    ):
        photos = {name: paths[:1] for name, paths in people}
        mated = [(name, paths[1]) for name, paths in people]
        decisions.report_rates(server[1], "LFW", "face", photos, mated, strangers[:STRANGER_COUNT])


if __name__ == "__main__":
    main()
