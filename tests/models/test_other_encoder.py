"""What the pipeline keeps and loses with a face encoder other than the built-in one."""

import numpy as np

from standoff_models.detection.people import InputImage
from standoff_models.encoding import encoders, tilt
from standoff_models.modalities import Modality
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role, Task
from standoff_models.pipeline import Pipeline
from tests.support import ENROLLED, MODELS_DIRECTORY, load_degraded_photo, write_pooling_pack


def test_other_encoder_loses_only_space_models_and_still_unwarps(pipeline, tmp_path):
    pack = write_pooling_pack(tmp_path / "pack", "face_encoder", 112, 112)
    other = Pipeline(ModelRegistry([pack], MODELS_DIRECTORY), pipeline.runtime)
    lost_roles = {role for role in Role if role.task in (Task.ADAPTER, Task.EMBEDDING_CHECKS)}
    assert set(other.registry.disabled_models) == lost_roles
    assert set(other.registry.entries) == set(pipeline.registry.entries) - lost_roles

    images = map(InputImage, load_degraded_photo(ENROLLED[0], "tilt-heavy"))
    frame = other.encode_probe(Modality.FACE, images).best_frame
    chips = [frame.chip, tilt.unwarp_chip(frame.chip, frame.tilt_field)]
    original, unwarped = encoders.encode_chips(other.networks, Role.FACE_ENCODER, chips)
    assert np.allclose(frame.template, unwarped, atol=1e-5)
    assert not np.allclose(frame.template, original, atol=1e-3)
