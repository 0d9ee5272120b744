"""Calls that import and export templates."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from standoff import arrays
from standoff.calls.base import (
    BULK_TIMEOUT_MULTIPLIER,
    Page,
    UnaryCall,
    convert_argument_errors,
    encode_modality,
)
from standoff.errors import InvalidArgumentError
from standoff.results import Templates
from standoff.v1 import standoff_pb2 as pb

_MAX_IMPORT_ROWS, _MAX_IMPORT_BYTES = 20_000, 32 * 2**20


def iterate_import_calls(
    gallery: str, subject_ids: Sequence[str], vectors: ArrayLike, *, modality: str, space: str
) -> Iterator[UnaryCall[int]]:
    """Yield an ImportTemplates call for each batch of rows. Its result is the new-row count."""
    with convert_argument_errors():
        rows = np.asarray(vectors, np.float32)
        if rows.ndim != 2 or len(rows) != len(subject_ids):
            raise InvalidArgumentError(
                f"vectors must have one row per subject id, got shape {rows.shape} "
                f"for {len(subject_ids)} subject_ids"
            )
        # The server checks each batch. Checking here rejects a bad row before any is imported.
        if not np.isfinite(rows).all():
            raise InvalidArgumentError("vectors must not contain NaN or infinite values")
        batch_size = max(1, min(_MAX_IMPORT_ROWS, _MAX_IMPORT_BYTES // max(1, rows[:1].nbytes)))
        for start in range(0, max(1, len(rows)), batch_size):
            request = pb.ImportTemplatesRequest(
                gallery=gallery,
                subject_ids=subject_ids[start : start + batch_size],
                vectors=arrays.encode_array(rows[start : start + batch_size]),
                modality=encode_modality(modality),
                space=space,
            )
            yield UnaryCall(request, lambda response: response.imported, BULK_TIMEOUT_MULTIPLIER)


def _parse_template_page(response: pb.ExportTemplatesResponse) -> Page[Templates]:
    templates = Templates(list(response.subject_ids), arrays.decode_array(response.vectors))
    return templates, response.next_page_token


@convert_argument_errors()
def build_export_templates_call(
    gallery: str, modality: str, page_token: int = 0
) -> UnaryCall[Page[Templates]]:
    """Build an ExportTemplates call for one page."""
    request = pb.ExportTemplatesRequest(
        gallery=gallery, modality=encode_modality(modality), page_token=page_token
    )
    return UnaryCall(request, _parse_template_page)
