import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from benchmarks.baseline import OpenCvPipeline
from standoff_models.arrays import l2_normalize, to_pixels
from standoff_models.detection.people import InputImage
from standoff_models.detection.yunet import detect_faces
from standoff_models.encoding import encoders, tilt
from standoff_models.encoding.probes import Probe
from standoff_models.errors import ModelError
from standoff_models.matching.searches import SearchParameters
from standoff_models.modalities import Modality
from standoff_models.packs.manifest import Preprocessing
from standoff_models.packs.registry import BUILTIN_DIRECTORY, ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.pipeline import Pipeline
from standoff_models.runtime import loading, sessions
from standoff_models.runtime.bound_graphs import BoundGraph, BoundSession
from standoff_models.runtime.devices import CUDA, ORT_CPU
from standoff_models.runtime.fixed_shapes import FixedShapeNetwork
from standoff_models.runtime.loading import load_network
from standoff_models.runtime.preparing import prepare_graph
from standoff_models.runtime.sessions import Runtime
from tests.support import (
    ENROLLED,
    MODELS_DIRECTORY,
    encode_image,
    load_photo,
    write_pooling_pack,
)

ENCODER = Role.FACE_ENCODER
FIELD = tilt.sample_gaussian_field(np.random.default_rng(0), (112, 112), 3, 8)


@pytest.fixture(scope="module")
def chips(pipeline):
    faces = [
        pipeline.modalities[Modality.FACE].locate_primary(InputImage(load_photo(name)))
        for name in ENROLLED[:7]
    ]
    return np.array([face.extract_chip(Preprocessing()) for face in faces])


def compute_cosines(first, second):
    return (
        l2_normalize(first.reshape(len(first), -1)) * l2_normalize(second.reshape(len(first), -1))
    ).sum(axis=1)


def test_inference_imports_no_telemetry_module():
    script = """
import sys
from benchmarks.common import create_pipeline
create_pipeline().warm_up()
print(*sys.modules)
"""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "onnxruntime" in process.stdout
    assert "openvino_telemetry" not in process.stdout


def test_templates_match_opencv_baseline(pipeline):
    opencv, photos = OpenCvPipeline(), [encode_image(load_photo(name)) for name in ENROLLED]
    templates = [
        pipeline.modalities[Modality.FACE].encode_gallery_template(
            pipeline.modalities[Modality.FACE].locator.locate_for_enrollment(InputImage(data))[0]
        )
        for data in photos
    ]
    assert (
        compute_cosines(
            np.array(templates), np.array([opencv.encode_track([data]) for data in photos])
        ).mean()
        > 0.98
    )


@pytest.mark.parametrize("role", [ENCODER, Role.FACE_ADAPTER])
@pytest.mark.parametrize("distortion", ["cropped", "clipped shadows", "clipped highlights"])
def test_int8_matches_float32_on_clipped_inputs(pipeline, chips, role, distortion):
    variants = {
        "cropped": np.pad(chips[:, 28:, 10:-10], ((0, 0), (28, 0), (10, 10), (0, 0))),
        "clipped shadows": chips - 90.0,
        "clipped highlights": chips + 90.0,
    }
    distorted = to_pixels(variants[distortion])
    float_network = load_network(pipeline.registry, role, Runtime(ORT_CPU))
    assert (
        np.median(
            compute_cosines(pipeline.networks[role](distorted)[0], float_network(distorted)[0])
        )
        > 0.98
    )


def test_in_graph_warping_matches_opencv_on_each_provider(pipeline, chips):
    float_pipeline = Pipeline(pipeline.registry, Runtime(ORT_CPU))
    expected = encoders.encode_chips(
        float_pipeline.networks, ENCODER, np.array([tilt.warp_image(chip, FIELD) for chip in chips])
    )
    assert (
        compute_cosines(
            encoders.encode_chips(float_pipeline.networks, ENCODER, chips), expected
        ).max()
        < 0.9
    )
    for tested in (float_pipeline, pipeline):
        assert (
            compute_cosines(
                encoders.encode_chips(tested.networks, ENCODER, chips, FIELD), expected
            ).min()
            > 0.98
        )


@pytest.mark.parametrize(
    ("role", "warping"),
    [
        (ENCODER, True),
        (ENCODER, False),
        (Role.FACE_ADAPTER, False),
        (Role.FACE_TILT, False),
        (Role.FACE_QUALITY, False),
        (Role.THERMAL_ADAPTER, False),
    ],
)
def test_cuda_graphs_run_batched_on_cpu(pipeline, chips, role, warping):
    graph = prepare_graph(pipeline.registry, role, CUDA, batched=True, warping=warping)
    grid = tilt.to_sampling_grid(FIELD) if warping else None
    reference = load_network(pipeline.registry, role, Runtime(ORT_CPU), warping)
    bound_graph = BoundGraph(
        role,
        lambda: BoundSession(graph, ORT_CPU),
        {(112, 112): (8,)},
        reference,
        provider=ORT_CPU,
        precision="float16",
        warping=warping,
    )
    outputs = bound_graph.run_batch((112, 112), np.split(chips, [1, 4]), grid)
    assert compute_cosines(outputs, reference(chips, grid)[0]).min() > 0.999


def test_letterboxed_detection_matches_detection_at_the_image_size(pipeline, monkeypatch):
    monkeypatch.setattr(loading, "list_input_shapes", lambda *_: {(256, 384): (1, 2)})
    graph = loading.load_bound_graph(pipeline.registry, Role.FACE_DETECTOR, ORT_CPU)
    letterboxed = FixedShapeNetwork(
        graph.description, lambda size, images, grid: graph.run_batch(size, [images], grid)
    )
    for name in ENROLLED[:8]:
        (expected,), (actual,) = (
            detect_faces(network, load_photo(name), 0.7, 0.75)
            for network in (pipeline.networks[Role.FACE_DETECTOR], letterboxed)
        )
        assert actual.landmarks == pytest.approx(expected.landmarks, abs=3)
        assert actual.confidence == pytest.approx(expected.confidence, abs=0.03)


@pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="CUDA may be present")
def test_cuda_device_raises_without_cuda_provider():
    with pytest.raises(ModelError, match="device is 'cuda'"):
        Runtime.from_device("cuda")


def test_checksum_mismatch_and_unknown_manifest_format_are_rejected(pipeline, tmp_path):
    pack = write_pooling_pack(tmp_path / "pack", "face_encoder", 112, 112)
    (pack / "own.onnx").write_bytes(b"other")
    with pytest.raises(ModelError, match="SHA-256"):
        Pipeline(ModelRegistry([pack], MODELS_DIRECTORY), pipeline.runtime).warm_up()
    (pack / "manifest.json").write_text(json.dumps({"format": 3, "name": "later"}))
    with pytest.raises(ModelError, match="format"):
        ModelRegistry([pack], MODELS_DIRECTORY)


def test_custom_encoder_disables_builtin_adapters_and_face_calibrations(tmp_path):
    registry = ModelRegistry(
        [write_pooling_pack(tmp_path / "pack", "face_encoder", 112, 112)], MODELS_DIRECTORY
    )
    assert not any(role.endswith("_adapter") for role in registry.entries)
    assert registry.calibrations == {}


@pytest.mark.parametrize(("height", "width"), [(128, 128), (112, 96)])
def test_custom_input_size_supports_visible_and_thermal_probes(pipeline, tmp_path, height, width):
    pack = write_pooling_pack(tmp_path / "pack", "face_encoder", height, width)
    custom_pipeline, image = (
        Pipeline(ModelRegistry([pack], MODELS_DIRECTORY), pipeline.runtime),
        load_photo(ENROLLED[0]),
    )
    face = custom_pipeline.modalities[Modality.FACE].locate_primary(InputImage(image))
    for modality in (Modality.FACE, Modality.THERMAL):
        # `encode_probe` would reject this visible photo as a thermal probe.
        frames = custom_pipeline.encode_frames(
            modality, [InputImage(image[..., 0], landmarks=face.landmarks)]
        )
        probe = Probe.from_frames(modality, frames)
        reference = custom_pipeline.encode_reference(modality, InputImage(image))
        (result,) = custom_pipeline.identify([probe], {modality: reference}, SearchParameters())
        assert result.candidates[0].score > 0.3


def test_corrupt_cached_graph_is_rebuilt(pipeline, chips, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "user_cache_path", lambda _: tmp_path)

    def predict_quality():
        return load_network(pipeline.registry, Role.FACE_QUALITY, pipeline.runtime)(chips)[0]

    expected, (cache_path,) = predict_quality(), tmp_path.iterdir()
    original_bytes = cache_path.read_bytes()
    middle = len(original_bytes) // 2
    cache_path.write_bytes(original_bytes[:middle] + bytes(4000) + original_bytes[middle + 4000 :])
    assert np.array_equal(predict_quality(), expected)
    assert cache_path.read_bytes() == original_bytes


def test_cuda_initialization_failure_reports_its_cause(monkeypatch, caplog):
    def raise_load_error():
        raise ModelError("libcudnn.so.9 is missing")

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, ORT_CPU])
    monkeypatch.setattr(sessions, "initialize_cuda", raise_load_error)
    assert Runtime.from_device("auto") == Runtime.from_device("cpu")
    assert [(r.levelname, "libcudnn" in r.getMessage()) for r in caplog.records] == [
        ("ERROR", True)
    ]
    with pytest.raises(ModelError, match="libcudnn"):
        Runtime.from_device("cuda")


def test_telemetry_is_disabled_before_onnx_runtime_is_imported():
    script = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
def print_setting(event, args):
    if event == "import" and args[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(print_setting)
import standoff_models.pipeline
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1"]


def test_builtin_files_total_under_30_mb():
    assert sum(path.stat().st_size for path in BUILTIN_DIRECTORY.iterdir()) < 30e6
