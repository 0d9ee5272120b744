"""The disk cache of OpenVINO's compiled models."""

import gc

import numpy as np
import pytest

from standoff_models.packs.roles import Role
from standoff_models.runtime import int8, loading

pytestmark = pytest.mark.skipif(not int8.is_installed(), reason="OpenVINO is not installed")


def test_cached_model_gives_equal_outputs_and_a_corrupt_one_is_rebuilt(
    pipeline, tmp_path, monkeypatch
):
    monkeypatch.setattr(loading, "user_cache_path", lambda _: tmp_path)
    chips = np.random.default_rng(0).integers(0, 256, (1, 112, 112, 3), np.uint8)

    def predict_tilt():
        network = loading.load_network(pipeline.registry, Role.FACE_TILT, pipeline.runtime)
        gc.collect()
        return network(chips)[0]

    expected, (model_path,) = predict_tilt(), tmp_path.glob("*.model")
    with monkeypatch.context() as patch:
        patch.setattr(type(int8.get_core()), "compile_model", None)
        assert np.array_equal(predict_tilt(), expected)
    model_path.write_bytes(model_path.read_bytes()[:-100])
    assert np.array_equal(predict_tilt(), expected)
