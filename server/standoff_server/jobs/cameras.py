"""Searches that read and update the mean template of each named camera."""

import zlib
from collections.abc import Mapping, Sequence

from standoff_models.calibration.cameras import CameraObservation
from standoff_models.calibration.normalization import COHORT_DEPTH
from standoff_models.encoding.probes import Probe
from standoff_models.matching.galleries import InMemoryGallery, SearchableGallery
from standoff_models.matching.searches import SearchParameters, SearchResult
from standoff_models.modalities import Modality
from standoff_server.workers.context import WorkerContext

# A face clearly shows the rank-1 candidate at this cosine, and this margin over the next one.
_CLEAR_SCORE, _CLEAR_MARGIN = 0.5, 0.2


def _get_reference_key(result: SearchResult, gallery: SearchableGallery) -> int | None:
    """Return a key for the reference that the probe of `result` clearly shows, if there is one.

    It ignores the decision, which depends on the camera's mean and would feed back into it.
    """
    if not result.candidates:
        return None
    first, second, *_ = [
        *(item.modality_scores.get(Modality.FACE, item.score) for item in result.candidates),
        0.0,
    ]
    if first < max(_CLEAR_SCORE, second + _CLEAR_MARGIN):
        return None
    if isinstance(gallery, InMemoryGallery):
        return zlib.crc32(gallery.vectors.tobytes())
    return result.candidates[0].subject


def identify_on_cameras(
    worker: WorkerContext,
    probes: Sequence[Probe],
    cameras: Sequence[str],
    galleries: Mapping[Modality, SearchableGallery],
    parameters: SearchParameters,
    body_probes: Sequence[Probe] = (),
    *,
    key_name: str,
    cohorts: Mapping[Modality, SearchableGallery] | None = None,
    count_faces: bool = True,
) -> list[SearchResult]:
    """Call `Pipeline.identify` with the means of `cameras`, then add the probes to those means.

    A camera's mean belongs to the API key `key_name`, so that no other key can influence it.
    """
    pipeline = worker.pipeline
    if not (any(cameras) and pipeline.uses_camera_means(probes[0].modality)):
        return pipeline.identify(probes, galleries, parameters, body_probes, cohorts=cohorts)
    gallery = galleries[Modality.FACE]
    keys = [(key_name, camera) for camera in cameras]
    means = worker.index.get_camera_means(keys) if gallery.subject_count < COHORT_DEPTH else []
    results = pipeline.identify(
        probes, galleries, parameters, body_probes, cohorts=cohorts, camera_means=means
    )
    if count_faces:
        worker.index.add_camera_observations(
            [
                CameraObservation(
                    (key_name, camera), probe.template, _get_reference_key(result, gallery)
                )
                for camera, probe, result in zip(cameras, probes, results, strict=True)
                if camera
            ]
        )
    return results
