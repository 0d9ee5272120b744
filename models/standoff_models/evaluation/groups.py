"""Error rates for groups that the user has labeled. No label is inferred."""

import csv
import io
import json
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from standoff_models.errors import InputError
from standoff_models.evaluation.metrics import RateEstimate, ScoreMatrix

_GLOBAL_FMR = 0.01
_MAX_LOGGED_NAMES = 5
log = logging.getLogger(__name__)


def _normalize_label(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split())


def read_groups(path: Path, columns: Sequence[str]) -> dict[str, set[str]]:
    """Return each group's subject ids, from a CSV file with a header and the ids in column one.

    `columns` selects the label columns; if it is empty, all are used.
    """
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    lines = text.splitlines()
    delimiter = max(",;\t|", key=lambda character: sum(character in line for line in lines))
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [[cell.strip() for cell in row] for row in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} of {path} is not CSV: {error}") from None
    if bad_row := next((row for row in rows if any("\n" in cell for cell in row)), None):
        raise InputError(f"in {path}, the row of {bad_row[0][:40]!r} has a quote that spans lines")
    header, *records = [row for row in rows if any(row[1:])] or [[]]  # Skips one-cell title rows.
    header = [_normalize_label(name) for name in header]
    selected = [_normalize_label(name) for name in columns] or [name for name in header[1:] if name]
    if not records or set(selected) - set(header):
        raise InputError(f"{path} needs a header, a person column, then {selected or 'labels'}")
    if duplicates := [name for name in selected if header.count(name) > 1]:
        raise InputError(f"the header of {path} names the column {duplicates[0]!r} twice")
    groups = defaultdict(set)
    for record in records:
        for name, label in zip(header, record, strict=False):
            if name in selected and label:
                groups[f"{name}={_normalize_label(label)}"].add(record[0])
    return dict(sorted(groups.items()))


def _find_subject_columns(subject_ids: Sequence[str], listed_ids: set[str]) -> dict[str, int]:
    """Return the index in `subject_ids` of each listed id, ignoring case and Unicode form."""
    exact_columns = {subject_id: column for column, subject_id in enumerate(subject_ids)}
    normalized_columns = defaultdict(list)
    for column, subject_id in enumerate(subject_ids):
        normalized_columns[_normalize_label(subject_id)].append(column)
    columns = {}
    for listed_id in listed_ids:
        if listed_id in exact_columns:
            matches = [exact_columns[listed_id]]
        else:
            matches = normalized_columns[_normalize_label(listed_id)]
        if len(matches) > 1:
            options = " or ".join(repr(subject_ids[column]) for column in matches)
            raise InputError(f"{listed_id!r} in --groups is ambiguous; write it as {options}")
        if matches:
            columns[listed_id] = matches[0]
    return columns


def _log_omissions(description: str, names: Sequence[str]) -> None:
    if names:
        examples = ", ".join(map(repr, names[:_MAX_LOGGED_NAMES]))
        log.warning("%s (%d): %s", description, len(names), examples)


def compute_group_rates(
    scores: ScoreMatrix, subject_ids: Sequence[str], groups: Mapping[str, set[str]]
) -> dict[str, dict[str, RateEstimate]]:
    """Return each group's error rates, at the one threshold that gives an overall FMR of 1%."""
    threshold = np.quantile(scores.non_mated_scores, 1 - _GLOBAL_FMR)
    listed_ids = set().union(*groups.values())
    columns = _find_subject_columns(subject_ids, listed_ids)
    rates = {}
    for group, member_ids in groups.items():
        members = np.unique([columns[member] for member in member_ids if member in columns])
        rows = np.isin(scores.mated_columns, members)
        if len(members) < 2 or not rows.any():
            continue
        group_scores = ScoreMatrix(scores.matrix[rows], scores.mated_columns[rows])
        within_group = ScoreMatrix(
            group_scores.matrix[:, members], np.searchsorted(members, group_scores.mated_columns)
        ).non_mated_scores
        pair_count = len(members) * (len(members) - 1) // 2
        non_match_count = int((group_scores.mated_scores <= threshold).sum())
        rates[group] = {
            "rank-1 errors": group_scores.estimate_rate(int((group_scores.ranks > 1).sum())),
            "false non-matches": group_scores.estimate_rate(non_match_count),
            "false matches within": RateEstimate.from_counts(
                int((within_group > threshold).sum()), within_group.size, pair_count
            ),
        }
    if groups and not rates:
        raise InputError(
            "no group names two enrolled people; the first column of --groups must match the "
            "subjects' directory names"
        )
    _log_omissions("people in the groups who are not enrolled", sorted(listed_ids - columns.keys()))
    _log_omissions(
        "groups omitted, with fewer than two enrolled people", sorted(groups.keys() - rates.keys())
    )
    return rates
