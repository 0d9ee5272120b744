import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics

from standoff_models.evaluation.metrics import RateEstimate, RocCurve, ScoreMatrix


@pytest.fixture
def scores():
    rng = np.random.default_rng(0)
    mated_columns = np.arange(300) % 40
    return ScoreMatrix(rng.normal(size=(300, 40)) + 2 * np.eye(40)[mated_columns], mated_columns)


@pytest.mark.parametrize("decimals", [1, 9])
def test_roc_agrees_with_scikit_learn(scores, decimals):
    labels = np.eye(40)[scores.mated_columns].ravel()
    values = scores.matrix.round(decimals).ravel()
    roc = RocCurve.from_scores(values[labels == 1], values[labels == 0])
    fars, tars, _ = metrics.roc_curve(labels, values, drop_intermediate=False)
    assert roc.auc == pytest.approx(metrics.roc_auc_score(labels, values))
    assert roc.compute_tar(0.01) == pytest.approx(tars[fars <= 0.01].max())
    assert roc.eer == pytest.approx(fars[np.abs(1 - tars - fars).argmin()], abs=0.015)


def test_ranks_agree_with_scikit_learn(scores):
    for rank in (1, 3, 5):
        expected = metrics.top_k_accuracy_score(scores.mated_columns, scores.matrix, k=rank)
        assert scores.compute_rank_rate(rank).value == pytest.approx(expected)
    expected = metrics.label_ranking_average_precision_score(
        np.eye(40)[scores.mated_columns], scores.matrix
    )
    assert scores.mean_average_precision == pytest.approx(expected)


def test_fnir_counts_a_wrong_rank1_candidate_as_a_miss(scores):
    threshold = np.sort(scores.non_mated_scores.max(axis=1))[-31]
    is_identified = (scores.mated_scores > threshold) & (scores.ranks == 1)
    assert scores.compute_fnir(0.1).value == pytest.approx(1 - is_identified.mean())


def test_confidence_interval_equals_scipy_wilson_interval():
    rate, expected = (
        RateEstimate.from_counts(7, 50),
        binomtest(7, 50).proportion_ci(method="wilson"),
    )
    assert (rate.low, rate.high) == pytest.approx(tuple(expected), abs=1e-4)
