"""Fit false-match rates to a site's cameras and people, and write them to a pack.

The fit starts from the rule that would otherwise apply, and moves only as far as the photos show.
It prints matches against FPIR before and after, with each half of the people decided by a fit on
the other half. The pack gets a fit on all.

Example:
  standoff calibrate people/ --out site --condition clean far
"""

import argparse
from collections.abc import Container, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from rich.console import Console

from standoff_models.calibration import fitting
from standoff_models.calibration.adaptation import fit_site_calibration
from standoff_models.commands import common
from standoff_models.errors import InputError
from standoff_models.evaluation import datasets, non_mated, operating_points
from standoff_models.evaluation.operating_points import OperatingPoint
from standoff_models.evaluation.trials import ProbeAttempt, Trial
from standoff_models.packs.calibration import Calibration
from standoff_models.packs.manifest import MANIFEST_FILENAME, add_to_pack

EXPECTED_ERRORS = common.EXPECTED_ERRORS
_TARGET_FMRS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
_MAX_COMPARED_PROBES = 2000
_MIN_TAIL_GAIN = 0.05  # in match rate, for the fitted tails to replace the gallery rule
Fold = tuple[Container[str], Calibration | None]  # people, and the calibration that decides them


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_trial_flags(parser, default_probe_count=20)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="PACK", help="the pack to write or add to"
    )
    parser.add_argument(
        "--source", help="what the calibration is called; default: the folder's name"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="PNG", help="where to draw the check; default: in the pack"
    )


def _report_observed_rates(observed_fmrs: list[float], pair_count: int, path: Path) -> None:
    """Print and plot the observed FMR at each of `_TARGET_FMRS`. Save the figure to `path`."""
    for target, observed in zip(_TARGET_FMRS, observed_fmrs, strict=True):
        if target * pair_count >= 1:
            print(f"stated {target:.0e}, observed {observed:.1e} on {pair_count:,} held-out pairs")
    figure = Figure((5, 5), layout="constrained")
    axes = figure.subplots()
    axes.loglog(_TARGET_FMRS, _TARGET_FMRS, "--", color="grey", label="as stated")
    points = {target: fmr for target, fmr in zip(_TARGET_FMRS, observed_fmrs, strict=True) if fmr}
    axes.loglog([*points], [*points.values()], "o-", label=f"{pair_count:,} held-out pairs")
    axes.set(xlabel="stated false-match rate", ylabel="observed")
    axes.legend()
    figure.savefig(path)


def _measure_folds(
    trial: Trial, attempts: Sequence[ProbeAttempt], folds: Sequence[Fold]
) -> list[OperatingPoint]:
    """Return the operating points, with each fold's people decided by its calibration."""
    depths = []
    for people, calibration in folds:
        pipeline = trial.pipeline.replace_calibration(trial.modality, calibration)
        selected = [attempt for attempt in attempts if attempt.subject_id in people]
        depths += operating_points.measure_match_depths(trial, pipeline, selected)
    return operating_points.compute_operating_points(depths)


def _remove_gallery_rule(calibration: Calibration) -> Calibration:
    return Calibration(**dict(calibration) | {"gallery_exponent": None})


def _compute_mean_match_rate(points: Sequence[OperatingPoint]) -> float:
    return fmean(point.matched or 0 for point in points)


def run_command(args: argparse.Namespace) -> None:
    other_packs = [pack for pack in args.pack if pack.resolve() != args.out.resolve()]
    args.pack += [args.out] if (args.out / MANIFEST_FILENAME).exists() else []
    pipeline, modality = common.create_pipeline(args), args.modality
    subjects = datasets.read_subjects(args.directory, modality, 1)
    trial = Trial(pipeline, modality, subjects)
    common.report_rejections(trial)
    labeled_samples = []
    for subject_id, samples in subjects.items():
        # A non-mated pair needs no second photo, so a subject's only photo can be its probe.
        probes = samples.probes or ([] if modality.is_cross_spectral else samples.gallery)
        labeled_samples += [(subject_id, sample) for sample in probes[: args.probes]]
    attempts = [
        attempt
        for condition in args.condition
        for attempt in trial.encode_attempts(labeled_samples, condition)
    ]
    population = non_mated.build_population(trial, attempts)
    centroids = pipeline.load_centroids(modality)
    basis = pipeline.registry.get_calibration_basis(modality)
    source = args.source or args.directory.resolve().name
    prior = common.find_prior_calibration(pipeline, modality, other_packs)
    fit = partial(fit_site_calibration, prior, centroids=centroids, basis=basis, source=source)
    calibration = fit(population)
    halves = [set(list(subjects)[first::2]) for first in (0, 1)]
    try:
        folds = [(half, fit(population.select_subjects(set(subjects) - half))) for half in halves]
    except InputError:
        print("There are too few people to hold out a half, so the fit is checked on all of them.")
        folds = [(set(subjects), calibration)]

    compared = [attempt for attempt in attempts if attempt.subject_id in trial.subject_columns]
    compared = compared[:: len(compared) // _MAX_COMPARED_PROBES + 1]
    before = _measure_folds(trial, compared, [(subjects, prior)])
    after = _measure_folds(trial, compared, folds)
    if calibration.gallery_exponent is not None:
        tail_folds = [(people, _remove_gallery_rule(item)) for people, item in folds]
        by_tails = _measure_folds(trial, compared, tail_folds)
        if _compute_mean_match_rate(by_tails) > _compute_mean_match_rate(after) + _MIN_TAIL_GAIN:
            calibration, after = _remove_gallery_rule(calibration), by_tails
    add_to_pack(args.out, calibration={modality: calibration})
    start = repr(prior.source) if prior else "each gallery's own scores"
    print(f"Calibrated {modality} in {args.out}, starting from {start}.")
    print(f"{len(compared):,} probes among {len(trial.subject_columns):,} people:")
    curves = {"before": before, "after": after}
    Console().print(operating_points.build_operating_table(curves, args.searches_per_day))
    if len(folds) > 1:
        held_out_people, held_out_fit = folds[0]
        held_out = population.select_subjects(held_out_people)
        observed_fmrs, pair_count = fitting.measure_false_match_rates(
            held_out_fit, centroids, held_out, _TARGET_FMRS
        )
        plot_path = args.plot or args.out / f"calibration-{modality}.png"
        _report_observed_rates(observed_fmrs, pair_count, plot_path)
