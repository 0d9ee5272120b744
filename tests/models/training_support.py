"""Helpers shared by the training tests."""

import logging
from functools import cache

from torch.onnx._internal.exporter._registration import ONNXRegistry

from standoff_models.training.recipes import distillation, identity, input_checks, int8_ranges, tilt
from tests.support import SUBJECT_IDS, encode_image, load_photo

# The exporter rebuilds its operator table on each call, which is 40% of a small export.
_get_operator_table = staticmethod(cache(ONNXRegistry.from_torchlib))


def shrink_recipes(monkeypatch):
    """Reduce the batch sizes and example counts that do not scale with the step count."""
    monkeypatch.setattr(ONNXRegistry, "from_torchlib", _get_operator_table)
    # pytest attaches handlers to a non-propagating logger, and torch then records each traced call.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(input_checks, "_BATCH_SIZE", 8)
    monkeypatch.setattr(distillation, "_BATCH_SIZE", 4)
    monkeypatch.setattr(distillation, "_NEW_FACES_PER_STEP", 2)
    monkeypatch.setattr(distillation, "_WARM_START_STEP_COUNT", 2)
    monkeypatch.setattr(identity, "_BATCH_SIZE", 8)
    monkeypatch.setattr(identity, "_RANGE_EXAMPLE_COUNT", 12)
    monkeypatch.setattr(int8_ranges, "_PORTRAIT_COUNT", 4)
    monkeypatch.setattr(int8_ranges, "_SCENE_COUNT", 1)
    monkeypatch.setattr(tilt, "_BATCH_SIZE", 4)


def write_subject_photos(directory, make_image, subject_count=6, photo_count=3):
    for subject_index in range(subject_count):
        (directory / str(subject_index)).mkdir(parents=True)
        for index in range(photo_count):
            (directory / str(subject_index) / f"{index}.tiff").write_bytes(
                encode_image(make_image(subject_index, index), ".tiff")
            )
    return directory


def load_face(subject_index, index):
    return load_photo(SUBJECT_IDS[subject_index], index)
