"""Recipe tests: a few steps must reduce the loss, and the resulting pack must load and run."""

import sys
from functools import cache

import numpy as np
import pytest
import torch

import standoff_models.commands.train  # noqa: F401  (imports the recipes for patching)
from standoff_models import training
from standoff_models.detection.people import InputImage
from standoff_models.encoding import encoders, tilt
from standoff_models.modalities import Modality
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.pipeline import Pipeline
from standoff_models.simulation import emission
from standoff_models.simulation.canvas import Portrait
from standoff_models.training.networks import unwarping
from standoff_models.training.networks.compact import CompactEncoder, ConvBlock, TiltPredictor
from standoff_models.training.networks.identity import MemoryBank
from standoff_models.training.networks.warm_start import warm_start_network
from standoff_models.training.optim.loop import TrainingBudget, fit_model
from standoff_models.training.optim.muon import create_muon_optimizers
from standoff_models.training.optim.soap import Soap
from standoff_models.training.recipes.cross_spectral import METHODS
from standoff_models.training.recipes.distillation import ReplayBuffer
from standoff_models.training.tensors import chips_to_tensor, tensor_to_chips
from tests.models.training_support import load_face, shrink_recipes, write_subject_photos
from tests.support import (
    MODELS_DIRECTORY,
    SUBJECT_IDS,
    load_degraded_photo,
    load_photo,
    make_body_image,
    run_server,
)


def fit_one_batch(model, optimizers, compute_loss, budget, checkpoint_path):
    """Train on step 0's batch only, and assert that its loss decreases.

    Two steps are too few to reduce the loss on new data.
    """
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] /= 30  # Without warm-up, the full learning rate may overshoot.
    losses = []

    def compute_first_batch_loss(_):
        losses.append(compute_loss(0))
        return losses[-1]

    last_step = fit_model(model, optimizers, compute_first_batch_loss, budget, checkpoint_path)
    with torch.no_grad():
        model.train()
        assert compute_loss(0).item() < losses[0].item(), (
            f"{checkpoint_path.name} did not reduce the loss"
        )
        model.eval()
    return last_step


@pytest.fixture
def run_training(run_cli, pipeline, tmp_path, monkeypatch):
    shrink_recipes(monkeypatch)
    for name, module in list(sys.modules.items()):
        if name.startswith(training.__name__) and getattr(module, "fit_model", None) is fit_model:
            monkeypatch.setattr(module, "fit_model", fit_one_batch)
    # Otherwise each step would sample a new batch.
    monkeypatch.setattr(ReplayBuffer, "sample_batch", cache(ReplayBuffer.sample_batch))

    def run_recipe(*arguments, steps=2):
        status, stdout, stderr = run_cli("train", *arguments, "--out", "pack", "--steps", steps)
        assert status == 0, stderr
        assert not list((tmp_path / "pack").glob("*.pt"))
        registry = ModelRegistry([tmp_path / "pack"], MODELS_DIRECTORY)
        return Pipeline(registry, pipeline.runtime), stdout

    return run_recipe


@pytest.mark.parametrize(
    ("recipe", "role"),
    [
        ("tilt", Role.FACE_TILT),
        ("quality", Role.FACE_QUALITY),
        ("thermal-detector", Role.THERMAL_DETECTOR),
    ],
)
def test_recipe_replaces_model_and_preserves_template_space(
    run_training, pipeline, tmp_path, recipe, role
):
    trained, _ = run_training(recipe, write_subject_photos(tmp_path / "people", load_face, 3, 1))
    chip = np.ascontiguousarray(
        load_face(0, 0)[None, 26:154, 26:154]
        if "detector" in role
        else load_face(0, 0)[None, 34:146, 34:146]
    )
    trained_output, builtin_output = (
        candidate_pipeline.networks[role](chip)[0] for candidate_pipeline in (trained, pipeline)
    )
    assert trained_output.shape == builtin_output.shape
    assert np.isfinite(trained_output).all()
    assert not np.allclose(trained_output, builtin_output)
    assert trained.registry.get_search_space(Modality.FACE) == pipeline.registry.get_search_space(
        Modality.FACE
    )


def test_trained_adapter_identifies_unseen_subjects(run_training, pipeline, tmp_path):
    trained, _ = run_training("adapter", write_subject_photos(tmp_path / "people", load_face, 4, 1))
    faces, names = pipeline.modalities[Modality.FACE], SUBJECT_IDS[10:18]
    gallery = np.array(
        [
            faces.encode_gallery_template(faces.locate_primary(InputImage(load_photo(name))))
            for name in names
        ]
    )
    chips = [
        faces.align_chip(
            faces.locate_primary(InputImage(load_degraded_photo(name, "far")[0]))
        ).pixels
        for name in names
    ]
    trained_output, builtin_output = (
        encoders.encode_chips(candidate_pipeline.networks, Role.FACE_ADAPTER, chips)
        for candidate_pipeline in (trained, pipeline)
    )
    assert (trained_output @ gallery.T).argmax(axis=1).tolist() == list(range(len(names)))
    assert not np.allclose(trained_output, builtin_output)


def test_thermal_adapter_trains_from_visible_portraits_only(run_training, pipeline, tmp_path):
    directory = write_subject_photos(tmp_path / "people", load_face, 4, 1)
    trained, _ = run_training("adapter", directory, "--modality", "thermal")
    chips = [load_face(0, 0)[34:146, 34:146]]
    trained_output, builtin_output = (
        encoders.encode_chips(candidate_pipeline.networks, Role.THERMAL_ADAPTER, chips)
        for candidate_pipeline in (trained, pipeline)
    )
    assert not np.allclose(trained_output, builtin_output)
    assert trained.registry.get_search_space(
        Modality.THERMAL
    ) == pipeline.registry.get_search_space(Modality.FACE)


def test_training_unwarp_matches_serving_unwarp():
    chip = load_face(0, 0)[34:146, 34:146]
    field = tilt.sample_gaussian_field(np.random.default_rng(0), (28, 28), 3, 2)
    (trained,) = tensor_to_chips(
        unwarping.unwarp_images(chips_to_tensor([chip]), torch.tensor(field).permute(2, 0, 1)[None])
    )
    served = tilt.unwarp_chip(chip, field).astype(int)
    assert np.abs(trained - served).mean() < 0.5 < np.abs(chip - served).mean() / 10


def test_warm_start_reproduces_builtin_tilt_predictor(pipeline):
    chips = np.array([load_face(subject_index, 0)[34:146, 34:146] for subject_index in range(4)])
    predictor = TiltPredictor(CompactEncoder(), CompactEncoder.widths)
    warm_start_network(predictor, pipeline.registry, Role.FACE_TILT, chips_to_tensor(chips))
    with torch.no_grad():
        fields = predictor(chips_to_tensor(chips)).numpy()
    served = pipeline.networks[Role.FACE_TILT](chips)[0]
    assert np.corrcoef(fields.ravel(), served.ravel())[0, 1] > 0.97


def test_adapter_recipe_rejects_dataset_without_sharp_portraits(run_cli, tmp_path):
    directory = write_subject_photos(
        tmp_path / "people", lambda *_: np.zeros((90, 90, 3), np.uint8), 2, 1
    )
    status, _, stderr = run_cli("train", "adapter", directory, "--out", "pack")
    assert status != 0
    assert "sharp portrait photos, got 0" in stderr


def test_soap_outperforms_adam_on_ill_conditioned_problem():
    torch.manual_seed(0)
    mixing = torch.linalg.qr(torch.randn(16, 16))[0] * torch.logspace(0, -2, 16)
    expected = torch.randn(8, 16)

    def measure_final_error(optimizer_class):
        kernel = torch.zeros(8, 16, requires_grad=True)
        optimizer = optimizer_class([kernel], 0.05)
        for _ in range(200):
            optimizer.zero_grad()
            ((kernel - expected) @ mixing).square().sum().backward()
            optimizer.step()
        return (kernel - expected).norm().item()

    assert measure_final_error(Soap) < measure_final_error(torch.optim.Adam) / 2


def test_resnet50_tilt_predictor_outputs_body_field_shape(run_training, tmp_path, body_backbone):
    directory = write_subject_photos(tmp_path / "people", make_body_image, 2, 1)
    trained, _ = run_training("tilt", directory, "--modality", "body", "--encoder", "resnet50")
    fields = encoders.predict_tilt(trained.networks, Role.BODY_TILT, [make_body_image(0)])
    assert fields[0].shape == (32, 16, 2)


@pytest.mark.parametrize("modality", ["face", "body"])
def test_identity_training_produces_servable_pack(run_training, request, tmp_path, modality):
    make_image = load_face
    flags = [
        "--unlabelled",
        write_subject_photos(
            tmp_path / "unlabeled", lambda offset, index: load_face(offset + 6, index), 2
        ),
    ]
    if modality == "body":
        make_image, flags = make_body_image, []
        request.getfixturevalue("body_backbone")
    trained, stdout = run_training(
        "identity",
        write_subject_photos(tmp_path / "people", make_image),
        "--modality",
        modality,
        *flags,
    )
    assert "held-out people, before" in stdout
    assert ("Round 1" in stdout) == (modality == "face")
    with run_server(trained, tmp_path / "data") as server:
        server.client.create_gallery("g")
        for subject_index in range(10, 14):
            server.client.enroll(
                "g", str(subject_index), make_image(subject_index, 0), modality=modality
            )
        result = server.client.identify("g", make_image(12, 1), modality=modality)
    assert (result.candidates[0].subject_id, result.decision) == ("12", "undecided")


@pytest.mark.parametrize("method", METHODS)
def test_cross_spectral_method_produces_servable_pack(run_training, pipeline, tmp_path, method):
    def render_thermal_face(subject_index, index):
        face = pipeline.modalities[Modality.FACE].locator.locate_primary(
            InputImage(load_face(subject_index, index))
        )
        return emission.render_thermal_image(
            Portrait.from_image(face.image, face.landmarks), np.random.default_rng(index)
        )

    directory = write_subject_photos(tmp_path / "pairs" / "visible", load_face, photo_count=2)
    if method == "adapter":
        source = [
            write_subject_photos(
                directory.with_name("thermal"), render_thermal_face, photo_count=2
            ).parent
        ]
    else:
        source = [directory, "--simulate"]
    trained, stdout = run_training("thermal", *source, "--method", method)
    assert "after:  EER" in stdout
    with run_server(trained, tmp_path / "data") as server:
        server.client.create_gallery("g")
        for subject_index in range(3):
            server.client.enroll("g", str(subject_index), load_face(subject_index, 0))
        result = server.client.identify("g", render_thermal_face(0, 0), modality="thermal")
        assert server.client.identify("g", load_face(0, 1)).match.subject_id == "0"
    assert result.decision == "undecided"
    probe = trained.encode_probe(Modality.THERMAL, [InputImage(render_thermal_face(0, 0))])
    for candidate in result.candidates:
        enrolled = InputImage(load_face(int(candidate.subject_id), 0))
        cosine = trained.encode_reference(Modality.THERMAL, enrolled).vectors[0] @ probe.template
        assert candidate.score == pytest.approx(cosine, abs=0.02)
    assert len(result.candidates) == 3


def test_interrupted_run_resumes_to_identical_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("standoff_models.training.optim.loop._CHECKPOINT_INTERVAL_SECONDS", -1)

    def train_linear_model(name, interrupt_step=None):
        torch.manual_seed(0)
        model, steps = torch.nn.Linear(3, 1), []

        def compute_loss(step):
            if step == interrupt_step:
                raise KeyboardInterrupt
            steps.append(step)
            return (model(torch.full((3,), float(step))) - 1).square().sum()

        fit_model(
            model,
            [torch.optim.Adam(model.parameters())],
            compute_loss,
            TrainingBudget(6),
            tmp_path / name,
        )
        return model.weight.tolist(), steps

    with pytest.raises(KeyboardInterrupt):
        train_linear_model("stopped.pt", interrupt_step=4)
    assert train_linear_model("stopped.pt") == (train_linear_model("whole.pt")[0], [4, 5])


def test_averaged_run_returns_mean_of_final_weights(tmp_path):
    model, history = torch.nn.Linear(1, 1, bias=False), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: history.append(model.weight.item()))
    budget = TrainingBudget(8, averaged_fraction=0.5)
    fit_model(model, [optimizer], lambda _: model.weight.sum(), budget, tmp_path / "mean.pt")
    assert model.weight.item() == pytest.approx(np.mean(history[4:]), abs=1e-6)
    assert model.weight.item() != pytest.approx(history[-1], abs=1e-2)


def test_float32_muon_matches_torch_muon():
    torch.manual_seed(0)
    block = ConvBlock(2, 6)
    initial = block.matrix.detach().clone()
    reference = initial.clone().requires_grad_()
    optimizers = (
        create_muon_optimizers(block, 0.01)[0],
        torch.optim.Muon([reference], 0.01, 0.05, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(5):
        block.matrix.grad = torch.randn_like(initial)
        reference.grad = block.matrix.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (block.matrix - reference).norm() < 0.05 * (reference - initial).norm()


def test_memory_bank_centers_converge_to_class_embeddings():
    torch.manual_seed(0)
    bank = MemoryBank(4, 16)
    embeddings = torch.randn(4, 16)
    labels = torch.arange(4)
    losses = [bank(embeddings, labels).item() for _ in range(20)]
    assert losses[-1] < 0.1 < losses[0]
