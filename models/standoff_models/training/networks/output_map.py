"""An adapter's final linear map, which attenuates the components common to all templates."""

import numpy as np

from standoff_models.arrays import Floats, l2_normalize
from standoff_models.runtime import graphs
from standoff_models.training.networks.onnx_module import OnnxModule

_MEAN_SHIFT_FRACTION = 0.45
_SHRINKAGE = 0.15


def compute_output_map(templates: Floats) -> Floats:
    """Return a matrix that shrinks the dominant directions of `templates` (partial whitening)."""
    second_moments = l2_normalize(templates).T @ l2_normalize(templates)
    normalized_moments = second_moments * len(second_moments) / second_moments.trace()
    return np.linalg.inv(np.eye(len(normalized_moments)) + _SHRINKAGE * normalized_moments).astype(
        np.float16
    )


def finalize_deltas(student: OnnxModule, adapted: Floats, pristine: Floats) -> graphs.Weights:
    """Return the student's weight deltas, with an output bias shift and an output map.

    `adapted` holds the student's outputs, and `pristine` the teacher's templates of the same faces.
    """
    # Degraded faces share a mean offset in template space, which makes a few gallery templates
    # hubs.
    shift = -_MEAN_SHIFT_FRACTION * adapted.mean(axis=0)
    output_map = compute_output_map(np.concatenate([pristine, adapted + shift]))
    return student.export_deltas() | {
        student.output_bias_name: shift,
        graphs.OUTPUT_MAP: output_map,
    }
