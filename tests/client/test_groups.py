"""Parsing the `evaluate --groups` file, and matching its names to subject directories."""

import numpy as np

from standoff_models.errors import InputError
from standoff_models.evaluation.groups import compute_group_rates, read_groups
from standoff_models.evaluation.metrics import ScoreMatrix
from tests.support import assert_raises_reason

SCORES = ScoreMatrix(np.eye(4), np.arange(4))


def test_group_names_match_after_normalization_and_omissions_are_logged(tmp_path, caplog):
    path = tmp_path / "groups.csv"
    path.write_text("Person\tSite\nZOË\tN\njosé\tN\nAnn\tS\nsam\tS\nGone\tW\n", "utf-16")
    rates = compute_group_rates(SCORES, ["Zoe\u0308", "José", "ann", "Sam"], read_groups(path, []))
    assert list(rates) == ["site=n", "site=s"]
    assert "'Gone'" in caplog.text
    assert "'site=w'" in caplog.text


def test_group_name_matching_two_directories_is_rejected():
    with assert_raises_reason(InputError, match="'Ann' or 'ann'"):
        compute_group_rates(SCORES, ["Ann", "ann", "b", "c"], {"site=n": {"ANN", "b"}})


def test_groups_file_with_unclosed_quote_is_rejected(tmp_path):
    (tmp_path / "groups.csv").write_text('person,site\na,"N\nb,N\n')
    with assert_raises_reason(InputError, match="quote"):
        read_groups(tmp_path / "groups.csv", [])
