"""The jobs of Verify."""

from collections.abc import Mapping
from dataclasses import replace

from standoff.v1 import standoff_pb2 as pb
from standoff_models.calibration.gallery_rule import MIN_SUBJECT_COUNT
from standoff_models.encoding.probes import Probe
from standoff_models.matching.galleries import (
    InMemoryGallery,
    LeaveOneOutGallery,
    SearchableGallery,
)
from standoff_models.matching.searches import DEFAULT_FPIR
from standoff_models.matching.whitened import uses_gallery_rule
from standoff_models.modalities import Modality
from standoff_server.converters import requests, responses
from standoff_server.converters.results import IdentificationResult, ResolvedCandidate
from standoff_server.converters.specs import SearchOptions, SearchSpec
from standoff_server.errors import NoTemplateError
from standoff_server.jobs.audit_events import AuditEvents
from standoff_server.jobs.cameras import identify_on_cameras
from standoff_server.jobs.galleries import (
    StoredGallery,
    get_gallery,
    get_search_space,
    load_crops,
    should_keep_crop,
)
from standoff_server.jobs.probes import ProbeFrames, build_probe
from standoff_server.store.audit import Involvement
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.workers.context import WorkerContext


def verify_reference_image(
    worker: WorkerContext, spec: SearchSpec, frames: ProbeFrames, reference: pb.Image, camera: str
) -> tuple[pb.VerifyResponse, AuditEvents]:
    """Compare `frames` with the person in the `reference` image."""
    probe = build_probe(worker, spec.modality, frames, keep_crop=False)
    worker.raise_if_cancelled()
    reference_image = requests.parse_image(reference)
    with worker.time_stage("encode"):
        references = worker.pipeline.encode_reference(probe.modality, reference_image)
    result = _compare_references(worker, probe, {probe.modality: references}, spec.options, camera)
    return _build_response(result, None, camera)


def verify_subject(
    worker: WorkerContext, spec: SearchSpec, frames: ProbeFrames, subject_id: str, camera: str
) -> tuple[pb.VerifyResponse, AuditEvents]:
    """Compare `frames` with the enrolled templates of `subject_id`."""
    store, gallery = worker.store, get_gallery(worker, spec.gallery_name)
    probe = build_probe(worker, spec.modality, frames, keep_crop=should_keep_crop(gallery))
    subject = store.subjects.get_subject(store.lookups, gallery, subject_id)
    photo_ids = [photo.id for photo in subject.photos]
    references, template_ids = {}, {}
    cohorts: dict[Modality, SearchableGallery] = {}
    for modality in probe.modality.search_modalities:
        if not (space := get_search_space(worker, gallery, modality)):
            continue
        templates = store.templates.get_photo_templates(store.lookups, space, photo_ids)
        if len(templates.ids):
            template_ids[modality] = templates.ids.tolist()
            crops = load_crops(worker, template_ids[modality])
            references[modality] = InMemoryGallery(templates.vectors, templates.subject_ids, crops)
            if uses_gallery_rule(worker.pipeline.get_estimator(modality), MIN_SUBJECT_COUNT):
                stored = StoredGallery(worker, gallery, modality)
                cohorts[modality] = LeaveOneOutGallery(stored, int(templates.subject_ids[0]))
    if not references:
        raise NoTemplateError(
            f"subject {subject_id!r} has no {probe.modality.gallery_modality} template"
        )
    result = _compare_references(worker, probe, references, spec.options, camera, cohorts)
    scored = result.candidates[0].scored
    # An InMemoryGallery's template ids are its row indices.
    template_id = template_ids[scored.modality][scored.template_id]
    owners = store.subjects.get_template_owners(store.lookups, [template_id])
    photo_id = next((photo_id for _, photo_id in owners.values()), 0)
    result = replace(result, candidates=[ResolvedCandidate(scored, subject, photo_id)])
    return _build_response(result, gallery, camera)


def _compare_references(
    worker: WorkerContext,
    probe: Probe,
    references: Mapping[Modality, InMemoryGallery],
    options: SearchOptions,
    camera: str,
    cohorts: Mapping[Modality, SearchableGallery] | None = None,
) -> IdentificationResult:
    """Search `references`, which hold one person's templates. The candidate has no subject."""
    parameters = options.build_parameters(DEFAULT_FPIR)
    with worker.time_stage("rank"):
        (result,) = identify_on_cameras(
            worker,
            [probe],
            [camera],
            references,
            parameters,
            key_name=options.key_name,
            cohorts=cohorts,
        )
    candidates = [ResolvedCandidate(result.candidates[0], None)]
    return IdentificationResult(
        result.decision,
        result.reason,
        candidates,
        probe,
        parameters.target_fpir,
        result.reranked,
        rate_basis=result.rate_basis,
    )


def _build_response(
    result: IdentificationResult, gallery: GalleryRecord | None, camera: str
) -> tuple[pb.VerifyResponse, AuditEvents]:
    events = AuditEvents().add_result(result, gallery, camera, Involvement.COMPARED)
    return pb.VerifyResponse(result=responses.build_identification(result)), events
