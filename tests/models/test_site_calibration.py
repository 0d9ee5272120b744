"""A site's calibration starts from the prior rule, and moves only as far as its data shows."""

import json

import numpy as np
import pytest

from standoff_models.calibration.adaptation import fit_site_calibration
from standoff_models.calibration.estimator import FalseMatchEstimator
from standoff_models.calibration.fitting import fit_calibration, measure_false_match_rates
from standoff_models.matching.whitened import uses_gallery_rule
from tests.models.test_calibration import BASIS, make_population
from tests.support import PHOTO_PATHS, SUBJECT_IDS


@pytest.fixture(scope="module")
def prior():
    return fit_calibration([make_population(400)], None, BASIS, "prior")


def compute_threshold_changes(prior, site, fpir):
    pairs = zip(prior.tails, site.tails, strict=True)
    return np.array(
        [new.compute_threshold(fpir) - old.compute_threshold(fpir) for old, new in pairs]
    )


@pytest.mark.parametrize("seed", range(1, 5))
def test_site_like_the_prior_raises_no_threshold(prior, seed):
    site = fit_site_calibration(prior, make_population(60, seed), None, BASIS, "site")
    assert compute_threshold_changes(prior, site, 1e-3).max() <= 0


def test_site_that_exceeds_the_rate_is_tightened_until_it_holds(prior):
    site = fit_site_calibration(prior, make_population(60, 1, 0.6), None, BASIS, "site")
    held_out = make_population(300, 2, 0.6)
    before, after = (
        measure_false_match_rates(item, None, held_out, [1e-2, 1e-3])[0] for item in (prior, site)
    )
    assert before[0] > 0.1
    assert np.all(np.array(after) <= [1.25e-2, 1.5e-3])


def test_thresholds_fall_only_at_rates_that_the_site_measured(prior):
    site = fit_site_calibration(prior, make_population(60, 1, 0), None, BASIS, "site")
    assert compute_threshold_changes(prior, site, 1e-2)[0] < -0.03
    assert compute_threshold_changes(prior, site, 1e-5).min() == 0


def test_uncalibrated_space_keeps_the_gallery_rule_where_it_applies():
    site = fit_site_calibration(None, make_population(60), None, BASIS, "site")
    estimator = FalseMatchEstimator(site, None)
    assert (site.gallery_exponent, site.min_subject_count) == (1, 1)
    assert [uses_gallery_rule(estimator, count) for count in (9, 10)] == [False, True]


def test_commands_report_matches_before_and_after(run_cli, tmp_path):
    for name in SUBJECT_IDS[:12]:
        (directory := tmp_path / "people" / name).mkdir(parents=True)
        for path in PHOTO_PATHS[name][:2]:
            (directory / path.name).symlink_to(path)
    status, output, _ = run_cli("calibrate", "people", "--out", "site", "--searches-per-day", 5000)
    (row,) = (line.split() for line in output.splitlines() if line.split()[:1] == ["0.1"])
    assert (status, row[-1]) == (0, "5")
    assert float(row[2]) >= float(row[1]) > 50
    document = json.loads(run_cli("evaluate", "people", "--pack", "site", "--json")[1])
    curves = document["conditions"]["clean"]["operating_points"]
    assert 100 * curves["before"][2]["matched"] == pytest.approx(float(row[1]), abs=0.1)
    assert [point["fpir"] for point in curves["after"]] == [0.1, 0.01, 0.001, 0.0001]
