"""Runs non-mated searches through the pipeline, to build the populations of a calibration."""

from collections.abc import Sequence

from standoff_models.calibration.populations import NonMatedProbe, Population
from standoff_models.encoding.probes import Probe
from standoff_models.evaluation.trials import ProbeAttempt, Trial, map_parallel
from standoff_models.matching.galleries import LeaveOneOutGallery, SearchableGallery
from standoff_models.matching.searches import SearchParameters
from standoff_models.pipeline import Pipeline


def search_non_mated_probe(
    pipeline: Pipeline, probe: Probe, subject_id: str, subject: int, gallery: SearchableGallery
) -> NonMatedProbe:
    """Search `gallery` without `subject`, and return the probe's features after re-ranking."""
    others = LeaveOneOutGallery(gallery, subject)
    (scores,) = pipeline.score_candidates([probe], others, SearchParameters(candidate_count=1))
    return NonMatedProbe(subject_id, scores.probe_features, probe.best_frame.quality.overall)


def build_population(trial: Trial, attempts: Sequence[ProbeAttempt]) -> Population:
    """Search each attempt as a non-mated probe. `trial` must have one photo per subject."""

    def search_attempt(attempt: ProbeAttempt) -> NonMatedProbe | None:
        if attempt.probe is None:
            return None
        subject = trial.subject_columns.get(attempt.subject_id, -1)
        return search_non_mated_probe(
            trial.pipeline, attempt.probe, attempt.subject_id, subject, trial.gallery
        )

    probes = [probe for probe in map_parallel(search_attempt, attempts, "Searching") if probe]
    return Population(list(trial.subject_columns), trial.gallery.vectors, probes)
