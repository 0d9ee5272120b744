"""Renders an evaluation as one self-contained HTML page."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from standoff_models.arrays import Pixels
from standoff_models.evaluation.metrics import RateEstimate, ScoreMatrix
from standoff_models.evaluation.operating_points import OperatingPoint
from standoff_models.evaluation.outcomes import ProbeOutcome, describe_outcomes, tally_by_size
from standoff_models.evaluation.trials import ProbeAttempt, Trial
from standoff_models.imaging.images import encode_jpeg

_MAX_SHOWN_ERRORS = 8
_MAX_PLOTTED_SUBJECTS = 20
_STYLE = (
    "body{font-family:sans-serif;margin:2em}img{max-width:100%}"
    "table{display:block;overflow-x:auto}td,th{padding:.3em .8em;text-align:left}"
)


@dataclass(frozen=True)
class ConditionResult:
    """One condition's attempts, with their outcomes and scores."""

    attempts: Sequence[ProbeAttempt]
    outcomes: Sequence[ProbeOutcome]
    scores: ScoreMatrix
    group_rates: Mapping[str, Mapping[str, RateEstimate]]
    operating_points: Mapping[str, Sequence[OperatingPoint]]  # by calibration


def format_percent(value: RateEstimate | float | None) -> str:
    """Format `value` as a percentage, with its interval if it has one. None gives ""."""
    if value is None:
        return ""
    return str(value) if isinstance(value, RateEstimate) else f"{100 * value:.1f}"


def _render_image(data: bytes, image_format: str, label: str) -> str:
    url = f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"
    return f'<img alt="{escape(label)}" src="{url}">'


def _render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return an HTML table. `header` is escaped, but the cells of `rows` must already be HTML."""
    lines = ["".join(f"<th>{escape(name)}</th>" for name in header)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _render_rate_table(title: str, rows: Mapping[str, Mapping[str, RateEstimate]]) -> str:
    cells = ([escape(name), *map(str, rates.values())] for name, rates in rows.items())
    return _render_table((title, *next(iter(rows.values()))), cells)


def _render_plots(trial: Trial, results: Mapping[str, ConditionResult]) -> str:
    """Return an image of the CMC curves, the ROC curves and a t-SNE plot of the templates."""
    figure = Figure((15, 4.5), layout="constrained")
    cmc_axes, roc_axes, tsne_axes = figure.subplots(1, 3)
    ranks = np.arange(1, min(20, len(trial.subject_columns)) + 1)
    probe_templates, probe_subjects = [], []
    for name, result in results.items():
        roc = result.scores.compute_roc()
        cmc_axes.plot(ranks, (result.scores.ranks[:, None] <= ranks).mean(axis=0), label=name)
        roc_axes.semilogx(roc.false_accepts, roc.true_accepts, label=name)
        for attempt in result.attempts:
            subject = trial.subject_columns[attempt.subject_id]
            if attempt.probe and subject < _MAX_PLOTTED_SUBJECTS:
                probe_templates.append(attempt.probe.template)
                probe_subjects.append(subject)
    probe_count, is_plotted = len(probe_templates), trial.gallery.subjects < _MAX_PLOTTED_SUBJECTS
    templates = np.array([*probe_templates, *trial.gallery.vectors[is_plotted]])
    perplexity = min(15, (len(templates) - 1) / 2)
    points = TSNE(perplexity=perplexity, init="random", random_state=0).fit_transform(templates)
    colors = {"cmap": "tab20", "vmin": 0, "vmax": _MAX_PLOTTED_SUBJECTS - 1}
    tsne_axes.scatter(*points[:probe_count].T, c=probe_subjects, s=14, **colors)
    tsne_axes.scatter(
        *points[probe_count:].T, c=trial.gallery.subjects[is_plotted], marker="*", s=90, **colors
    )
    cmc_axes.set(title="CMC", xlabel="rank", ylabel="identified")
    roc_axes.set(title="ROC", xlabel="false accepts", ylabel="true accepts")
    tsne_axes.set(title="t-SNE: a colour for each person, stars enrolled", xticks=[], yticks=[])
    cmc_axes.legend()
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=80)
    return _render_image(stream.getvalue(), "png", "CMC, ROC and t-SNE")


def _render_ranking_errors(trial: Trial, result: ConditionResult) -> str:
    """Return a table of the probes whose mate is furthest below the rank-1 candidate."""
    subject_ids, scores = list(trial.subject_columns), result.scores
    registry = trial.pipeline.registry
    preprocessing = registry.get_preprocessing(registry.get_gallery_role(trial.modality))

    def render_chip(chip: Pixels, caption: str) -> str:
        return f"{_render_image(encode_jpeg(chip, 85), 'jpeg', caption)}<br>{escape(caption)}"

    def render_subject(row: int, column: int) -> str:
        crop = trial.gallery.crops[int(np.argmax(trial.gallery.subjects == column))]
        assert crop is not None
        caption = f"{subject_ids[column]}: {scores.matrix[row, column]:.2f}"
        return render_chip(crop.to_person().extract_chip(preprocessing), caption)

    margins = scores.non_mated_scores.max(axis=1) - scores.mated_scores
    rows = []
    for row in np.argsort(-margins)[:_MAX_SHOWN_ERRORS]:
        attempt = result.attempts[row]
        if margins[row] > 0 and attempt.probe:
            probe_cell = render_chip(attempt.probe.best_frame.chip, attempt.sample.paths[0].name)
            rank1_cell = render_subject(row, int(scores.matrix[row].argmax()))
            rows.append([probe_cell, rank1_cell, render_subject(row, scores.mated_columns[row])])
    header = ("probe", "ranked first", "true subject")
    return _render_table(header, rows) if rows else "<p>None.</p>"


def render_report(trial: Trial, results: Mapping[str, ConditionResult], target_fpir: float) -> str:
    """Return the HTML page for `results`, which are keyed by condition."""
    summaries = [result.scores.summarize_metrics() for result in results.values()]
    rows = [
        [metric, *(format_percent(summary.get(metric)) for summary in summaries)]
        for metric in summaries[0]
    ]
    html = [
        "<!doctype html><meta charset=utf-8><title>Standoff evaluation</title>",
        f"<style>{_STYLE}</style>",
        f"<h1>{trial.modality} probes against {len(trial.subject_columns)} people</h1>",
        "<p>In percent, with 95% intervals. Every condition but clean is simulated. "
        "This page shows people's photos: keep it as private as they are.</p>",
    ]
    if trial.rejected_samples:
        html.append(f"<p>The server would refuse {len(trial.rejected_samples)} gallery photos.</p>")
    for name, result in results.items():
        description = escape(describe_outcomes(result.outcomes, target_fpir))
        html.append(f"<h2>Decisions: {name}</h2><p>{description}</p>")
        html.append(_render_rate_table("size", tally_by_size(result.outcomes)))
    html += ["<h2>Ranking</h2>", _render_table(("", *results), rows), _render_plots(trial, results)]
    for name, result in results.items():
        if result.group_rates:
            html += [f"<h2>Groups: {name}</h2>", _render_rate_table("group", result.group_rates)]
        html += [f"<h2>Worst ranking mistakes: {name}</h2>", _render_ranking_errors(trial, result)]
    return "\n".join(html)
