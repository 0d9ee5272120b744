"""Biometric metrics from a score matrix with a row per probe and a column per subject."""

import math
from dataclasses import dataclass

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.matching.galleries import Ids

NO_FACE_SCORE = -2.0  # every subject's score for a probe in which no face was found


@dataclass(frozen=True)
class RateEstimate:
    """A proportion of `count` trials, and its confidence interval. The fields are JSON keys."""

    value: float
    low: float
    high: float
    count: int

    @classmethod
    def from_counts(
        cls, event_count: float, trial_count: int, independent_count: int | None = None
    ) -> RateEstimate:
        """Return the rate with its 95% Wilson interval, over `independent_count` if it is given."""
        value, n, z = event_count / trial_count, independent_count or trial_count, 1.96
        center = (value + z * z / (2 * n)) / (1 + z * z / n)
        margin = z * math.sqrt(value * (1 - value) / n + z * z / (4 * n * n)) / (1 + z * z / n)
        return cls(float(value), max(0.0, center - margin), min(1.0, center + margin), trial_count)

    def __str__(self) -> str:
        return f"{100 * self.value:.1f} ({100 * self.low:.1f}-{100 * self.high:.1f})"


@dataclass(frozen=True)
class RocCurve:
    """The false and true accept rates at each threshold, in descending order of threshold."""

    false_accepts: Floats
    true_accepts: Floats

    @classmethod
    def from_scores(cls, mated: Floats, non_mated: Floats) -> RocCurve:
        thresholds = np.unique(np.concatenate([mated, non_mated, [np.inf]]))[::-1]
        rates = (
            1 - np.searchsorted(np.sort(scores), thresholds) / len(scores)
            for scores in (non_mated, mated)
        )
        return cls(*rates)

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.true_accepts, self.false_accepts))

    @property
    def eer(self) -> float:
        far_minus_frr = self.false_accepts + self.true_accepts - 1
        return float(np.interp(0, far_minus_frr, self.false_accepts))

    def compute_tar(self, far: float) -> float:
        """Return the highest true accept rate whose false accept rate is at most `far`."""
        return float(self.true_accepts[self.false_accepts <= far + 1e-12].max())


@dataclass(frozen=True)
class ScoreMatrix:
    matrix: Floats
    mated_columns: Ids  # the column of each probe's subject

    @property
    def mated_scores(self) -> Floats:
        return self.matrix[np.arange(len(self.mated_columns)), self.mated_columns]

    @property
    def non_mated_scores(self) -> Floats:
        """Each probe's row without its mated column."""
        mask = np.arange(self.matrix.shape[1]) != self.mated_columns[:, None]
        rows: Floats = self.matrix[mask].reshape(len(self.mated_columns), -1)
        return rows

    @property
    def ranks(self) -> Ids:
        """The 1-based rank of each probe's mate. A tie counts against the probe."""
        ranks: Ids = (self.non_mated_scores >= self.mated_scores[:, None]).sum(axis=1) + 1
        return ranks

    def estimate_rate(self, event_count: float) -> RateEstimate:
        """Return the rate of `event_count` among the probes.

        One subject's probes are correlated, so the interval's sample size is the subject count.
        """
        subject_count = len(set(self.mated_columns.tolist()))
        return RateEstimate.from_counts(event_count, len(self.mated_columns), subject_count)

    def compute_rank_rate(self, rank: int) -> RateEstimate:
        """Return the proportion of probes whose mate is at `rank` or better."""
        return self.estimate_rate(int((self.ranks <= rank).sum()))

    @property
    def mean_average_precision(self) -> float:
        """The mAP over ranked subjects. With one mate per probe, it is the mean reciprocal rank."""
        return float((1 / self.ranks).mean())

    def compute_roc(self) -> RocCurve:
        return RocCurve.from_scores(self.mated_scores, self.non_mated_scores.ravel())

    def compute_fnir(self, fpir: float) -> RateEstimate:
        """Return the FNIR at `fpir`. Each probe without its mate is also a non-mated search."""
        mated = np.where(self.ranks == 1, self.mated_scores, NO_FACE_SCORE - 1)
        tpir = RocCurve.from_scores(mated, self.non_mated_scores.max(axis=1)).compute_tar(fpir)
        return self.estimate_rate((1 - tpir) * len(mated))

    def summarize_metrics(self) -> dict[str, RateEstimate | float]:
        """Return the metrics by name, omitting operating points that have too few samples."""
        roc, probe_count = self.compute_roc(), len(self.mated_columns)
        return {
            **{f"rank-{rank}": self.compute_rank_rate(rank) for rank in (1, 3, 5)},
            "mAP": self.mean_average_precision,
            "AUC": roc.auc,
            "EER": roc.eer,
            **{
                f"TAR at FAR {far:g}": self.estimate_rate(roc.compute_tar(far) * probe_count)
                for far in (1e-2, 1e-3, 1e-4)
                if far * self.non_mated_scores.size >= 1
            },
            **{
                f"FNIR at FPIR {fpir:g}": self.compute_fnir(fpir)
                for fpir in (0.1, 0.01)
                if fpir * probe_count >= 1
            },
        }
