"""The demo figure: a probe, its predicted tilt, and the top 5 before and after re-ranking."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from standoff import Identification
from standoff_models.imaging.images import read_image


@dataclass(frozen=True)
class RerankComparison:
    """One mated probe's identification results, without and with re-ranking."""

    subject_id: str
    probe: bytes
    before: Identification
    after: Identification

    def is_rank1_correct(self, result: Identification) -> bool:
        return result.candidates[0].subject_id == self.subject_id

    @property
    def display_priority(self) -> tuple[bool, bool, bool]:
        """A sort key that is highest for a rank-1 error that re-ranking corrected."""
        return (
            self.is_rank1_correct(self.after),
            not self.is_rank1_correct(self.before),
            self.after.reranked,
        )


def _draw_image(axes: Any, jpeg: bytes, title: str, color: str = "black") -> None:
    axes.imshow(read_image(jpeg)[..., ::-1])
    axes.set_title(title, color=color, fontsize=9, parse_math=False)


def draw_rerank_figure(trials: Sequence[RerankComparison], path: Path) -> None:
    """Save a figure of one of `trials` to `path`, preferring one that re-ranking corrected."""
    trial = max(trials, key=lambda comparison: comparison.display_priority)
    figure = Figure((12, 4.8), layout="constrained")
    grid = figure.subplots(2, 6)
    _draw_image(grid[0, 0], trial.probe, f"probe: {trial.subject_id}\nsimulated turbulence")
    if trial.after.tilt is not None:
        horizontal, vertical = trial.after.tilt[::2, ::2].transpose(2, 0, 1)
        grid[1, 0].quiver(horizontal, vertical, angles="xy")
        grid[1, 0].set_aspect(1)
        grid[1, 0].invert_yaxis()
        grid[1, 0].set_title("predicted tilt", fontsize=9)
    for row, label, result in ((0, "first pass", trial.before), (1, "re-ranked", trial.after)):
        for rank, candidate in enumerate(result.candidates[:5], 1):
            color = "green" if candidate.subject_id == trial.subject_id else "black"
            title = f"{label} #{rank}\n{candidate.subject_id}: {candidate.score:.2f}"
            _draw_image(grid[row, rank], candidate.crop or b"", title, color)
    for axes in grid.flat:
        axes.axis("off")
    figure.savefig(path, dpi=90)
