"""Running the pipeline's search on a stored gallery, and resolving candidates to subjects."""

from collections.abc import Iterator, Sequence

from standoff_models.encoding.probes import Probe
from standoff_models.matching.searches import MatchDecision, SearchResult
from standoff_models.modalities import Modality
from standoff_server.converters import validation
from standoff_server.converters.results import IdentificationResult, ResolvedCandidate
from standoff_server.converters.specs import SearchOptions
from standoff_server.errors import NoTemplateError
from standoff_server.jobs.cameras import identify_on_cameras
from standoff_server.jobs.galleries import StoredGallery, get_template_owners, load_crops
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.workers.context import WorkerContext


def search_probes(
    worker: WorkerContext,
    gallery: GalleryRecord,
    probes: Sequence[Probe],
    options: SearchOptions,
    cameras: Sequence[str] = (),
) -> list[IdentificationResult]:
    """Return a result for each of `probes`, which share one modality and one gallery scan.

    If given, `cameras` names the camera of each probe.
    """
    if not probes:
        return []
    results, payload_bytes = [], 0
    for result in _search_gallery(worker, gallery, probes, options, cameras):
        payload_bytes = validation.validate_response_size(payload_bytes + result.payload_bytes)
        results.append(result)
    return results


def search_person(
    worker: WorkerContext,
    gallery: GalleryRecord,
    probes: Sequence[Probe],
    options: SearchOptions,
    camera: str = "",
    *,
    count_face: bool = True,
) -> IdentificationResult:
    """Return one result for one person, whose `probes` are [face], [body] or [face, body].

    With `count_face`, the face joins the mean template of `camera`. Set it once for each track.
    """
    (result,) = _search_gallery(
        worker, gallery, probes[:1], options, [camera], probes[1:], count_faces=count_face
    )
    return result


def find_unmatchable_reason(
    worker: WorkerContext, gallery: GalleryRecord, modality: Modality, options: SearchOptions
) -> str:
    """Return why no probe of `modality` can match in `gallery` as it is now, or "" if one can."""
    spaces = {key: StoredGallery(worker, gallery, key) for key in modality.search_modalities}
    spaces = {key: space for key, space in spaces.items() if space.template_count}
    if not spaces:
        return f"gallery {gallery.name!r} has no templates that a {modality} probe is compared with"
    parameters = options.build_parameters(gallery.default_fpir)
    target_fpir = parameters.target_fpir / parameters.fpir_divisor / len(spaces)
    reasons = [
        worker.pipeline.find_unmatchable_reason(
            key, space.subject_count, space.template_count, target_fpir
        )
        or worker.pipeline.check_gallery(key, space)
        for key, space in spaces.items()
    ]
    return reasons[0] if all(reasons) else ""


def _search_gallery(
    worker: WorkerContext,
    gallery: GalleryRecord,
    probes: Sequence[Probe],
    options: SearchOptions,
    cameras: Sequence[str],
    body_probes: Sequence[Probe] = (),
    *,
    count_faces: bool = True,
) -> Iterator[IdentificationResult]:
    """Search for `probes`, and resolve the results lazily so that a size limit can stop early."""
    modality = probes[0].modality
    search_modalities = [*modality.search_modalities, *([Modality.BODY] if body_probes else [])]
    galleries_by_modality = {
        search_modality: StoredGallery(worker, gallery, search_modality)
        for search_modality in search_modalities
    }
    searched_galleries = [*galleries_by_modality.values()]
    if not any(searched.template_count for searched in searched_galleries):
        _reject_modality_mismatch(worker, gallery, modality)
    parameters = options.build_parameters(gallery.default_fpir)
    with worker.time_stage("rank"):
        results = identify_on_cameras(
            worker,
            probes,
            cameras,
            galleries_by_modality,
            parameters,
            body_probes,
            key_name=options.key_name,
            count_faces=count_faces,
        )
    for probe, result in zip(probes, results, strict=True):
        yield _resolve_result(
            worker, searched_galleries, result, probe, options, parameters.target_fpir
        )


def _reject_modality_mismatch(
    worker: WorkerContext, gallery: GalleryRecord, modality: Modality
) -> None:
    """Raise `NoTemplateError` if `gallery` has photos, but only of other modalities.

    An `unknown` decision would claim that the person is not enrolled, which the search cannot tell.
    """
    other_modalities = {space.kind for space in gallery.spaces.values()}
    other_modalities.discard(modality.gallery_modality)
    enrolled_modalities = sorted(
        other
        for other in other_modalities
        if galleries.has_photos(worker.store.lookups, gallery, other)
    )
    if enrolled_modalities:
        raise NoTemplateError(
            f"gallery {gallery.name!r} has no templates that a {modality} probe can be compared "
            f"with; it holds only {' and '.join(enrolled_modalities)} photos"
        )


def _resolve_result(
    worker: WorkerContext,
    searched_galleries: Sequence[StoredGallery],
    result: SearchResult,
    probe: Probe,
    options: SearchOptions,
    target_fpir: float,
) -> IdentificationResult:
    """Resolve candidates to subjects, dropping any erased or expired since the index was synced."""
    template_ids = [candidate.template_id for candidate in result.candidates]
    with worker.time_stage("resolve"):
        owners = get_template_owners(worker, searched_galleries, template_ids)
        crops = (
            load_crops(worker, template_ids)
            if options.include_crops
            else [None] * len(template_ids)
        )
    candidates = [
        ResolvedCandidate(candidate, *owners[candidate.template_id], crop.jpeg if crop else b"")
        for candidate, crop in zip(result.candidates, crops, strict=True)
        if candidate.template_id in owners
    ]
    decision = result.decision
    if decision is MatchDecision.MATCH and template_ids[0] not in owners:
        decision = MatchDecision.UNKNOWN
    tilt_field = worker.pipeline.get_tilt_field(probe) if options.include_tilt else None
    return IdentificationResult(
        decision,
        result.reason,
        candidates,
        probe,
        target_fpir,
        result.reranked,
        tilt_field,
        rate_basis=result.rate_basis,
    )
