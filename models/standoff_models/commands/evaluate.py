"""Say what the server would decide on labelled photos, and measure its accuracy on them.

Example:
  standoff evaluate people/ --condition clean far --report report.html
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

from rich.console import Console
from rich.table import Table

from standoff_models.commands import common
from standoff_models.errors import InputError
from standoff_models.evaluation import datasets, groups, operating_points, outcomes, report
from standoff_models.evaluation.metrics import RateEstimate
from standoff_models.evaluation.trials import Trial
from standoff_models.matching.searches import DEFAULT_FPIR, RerankRule, SearchParameters
from standoff_models.modalities import Modality
from standoff_models.pipeline import Pipeline

EXPECTED_ERRORS = common.EXPECTED_ERRORS
_RERANK_RULES = {rule.name.lower().replace("_", "-"): rule for rule in RerankRule}


def _parse_fpir(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"fpir must be > 0 and < 1, got {text}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_trial_flags(parser, default_probe_count=10)
    parser.add_argument(
        "--fpir",
        type=_parse_fpir,
        default=DEFAULT_FPIR,
        help="the accepted chance that a stranger matches; default: the server's, %(default)s",
    )
    parser.add_argument(
        "--rerank",
        choices=_RERANK_RULES,
        default="fused",
        help="the rule; default: the server's, fused",
    )
    parser.add_argument(
        "--enrolled",
        type=common.parse_positive_int,
        default=1,
        help="photos of each person; default: 1",
    )
    parser.add_argument(
        "--thermal-enrolled",
        type=common.parse_positive_int,
        metavar="N",
        help="with --modality thermal: also enrol each person's first N thermal images",
    )
    parser.add_argument("--groups", type=Path, metavar="CSV", help="person, then their labels")
    parser.add_argument(
        "--group-by", nargs="+", default=[], metavar="COLUMN", help="of --groups; default: all"
    )
    parser.add_argument(
        "--report", type=Path, metavar="HTML", help="write a page with curves and worst mistakes"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _build_rate_table(title: str, rows: Mapping[str, Mapping[str, RateEstimate]]) -> Table:
    table = Table(title, *next(iter(rows.values())), box=None)
    for name, rates in rows.items():
        table.add_row(name, *map(str, rates.values()))
    return table


def _print_tables(results: dict[str, report.ConditionResult], args: argparse.Namespace) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for condition, result in results.items():
        console.print(f"{condition}: {outcomes.describe_outcomes(result.outcomes, args.fpir)}")
        console.print(_build_rate_table("% by size", outcomes.tally_by_size(result.outcomes)), "")
        curves = result.operating_points
        console.print(operating_points.build_operating_table(curves, args.searches_per_day), "")
    summaries = [result.scores.summarize_metrics() for result in results.values()]
    table = Table("Ranking, % (95% interval)", *results, box=None)
    for name in summaries[0]:
        table.add_row(name, *(report.format_percent(summary.get(name)) for summary in summaries))
    console.print(table)
    for condition, result in results.items():
        if result.group_rates:
            console.print(_build_rate_table(condition, result.group_rates))
    if results.keys() - {"clean"}:
        console.print("Every condition but clean is simulated.")


def _print_json(
    trial: Trial, results: dict[str, report.ConditionResult], args: argparse.Namespace
) -> None:
    conditions = {
        name: {
            "simulated": name != "clean",
            "probes": len(result.attempts),
            "no_face": sum(attempt.probe is None for attempt in result.attempts),
            "decisions": outcomes.tally_outcomes(result.outcomes),
            "decisions_by_size": outcomes.tally_by_size(result.outcomes),
            "operating_points": {
                label or "current": points for label, points in result.operating_points.items()
            },
            **result.scores.summarize_metrics(),
            "groups": result.group_rates,
        }
        for name, result in results.items()
    }
    document = {
        "people": len(trial.subject_columns),
        "refused": {str(sample.paths[0]): error.reason for sample, error in trial.rejected_samples},
        "fpir": args.fpir,
        "false_alarms_per_day": args.searches_per_day and args.searches_per_day * args.fpir,
        "conditions": conditions,
    }
    print(json.dumps(document, default=vars, indent=1))


def _select_pipelines(pipeline: Pipeline, modality: Modality) -> dict[str, Pipeline]:
    """Return the pipelines to compare: without and with a pack's calibration, if there is one."""
    prior = common.find_prior_calibration(pipeline, modality, ())
    if pipeline.registry.calibrations.get(modality) == prior:
        return {"": pipeline}
    return {"before": pipeline.replace_calibration(modality, prior), "after": pipeline}


def run_command(args: argparse.Namespace) -> None:
    if args.thermal_enrolled and args.modality is not Modality.THERMAL:
        raise InputError(f"--thermal-enrolled requires --modality thermal, got {args.modality}")
    subjects = datasets.read_subjects(args.directory, args.modality, args.enrolled)
    group_members = groups.read_groups(args.groups, args.group_by) if args.groups else {}
    trial = Trial(common.create_pipeline(args), args.modality, subjects)
    if count := args.thermal_enrolled:
        subjects = {
            subject_id: datasets.SubjectSamples(samples.probes[:count], samples.probes[count:])
            for subject_id, samples in subjects.items()
        }
        trial.enroll_thermal_photos(subjects)
    common.report_rejections(trial)
    pipelines = _select_pipelines(trial.pipeline, args.modality)
    parameters, results = SearchParameters(1, args.fpir, _RERANK_RULES[args.rerank]), {}
    for condition in args.condition:
        attempts = trial.encode_attempts(trial.list_mated_samples(subjects, args.probes), condition)
        scores = trial.score_attempts(attempts, parameters.rerank_rule)
        group_rates = groups.compute_group_rates(scores, list(trial.subject_columns), group_members)
        probe_outcomes = outcomes.decide_attempts(trial, attempts, parameters)
        curves = {
            label: operating_points.compute_operating_points(
                operating_points.measure_match_depths(
                    trial, pipeline, attempts, parameters.rerank_rule
                )
            )
            for label, pipeline in pipelines.items()
        }
        results[condition] = report.ConditionResult(
            attempts, probe_outcomes, scores, group_rates, curves
        )
    if args.report:
        args.report.write_text(report.render_report(trial, results, args.fpir), "utf-8", "replace")
    if args.json:
        _print_json(trial, results, args)
    else:
        _print_tables(results, args)
