"""Validation of request fields. The limits are far above normal use.

Each function returns the value that it was given, or raises an `InputError`.
"""

import json
import re
from typing import NoReturn

from standoff_models.errors import InputError
from standoff_models.modalities import Modality
from standoff_server.errors import ResponseTooLargeError

MAX_NAME_LENGTH = 256
MAX_METADATA_BYTES = 65_536
MAX_PHOTOS = 100
MAX_IMPORTED_TEMPLATES = 100_000
MAX_CANDIDATES = 100
MAX_PAGE_SIZE = 1000
MAX_PROBES = 256
MAX_RESPONSE_BYTES = 64 * 2**20  # counts only metadata and crops
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def validate_name(name: str, parameter: str) -> str:
    """Validate an identifier. Errors omit `name` itself, which may be personal data."""
    if not 1 <= len(name) <= MAX_NAME_LENGTH:
        raise InputError(
            f"{parameter} must have 1 to {MAX_NAME_LENGTH} characters, got {len(name):,}"
        )
    if not name.strip():
        raise InputError(f"{parameter} must not be blank, got only whitespace")
    if control := _CONTROL_CHARACTER.search(name):
        raise InputError(f"{parameter} must have no control character, got {control[0]!r}")
    return name


def validate_length(text: str, parameter: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Validate the length of free text, which may be empty."""
    if len(text) > max_length:
        raise InputError(
            f"{parameter} must have at most {max_length:,} characters, got {len(text):,}"
        )
    return text


def validate_response_size(response_bytes: int) -> int:
    """Validate the running total of a response's metadata and crop bytes."""
    if response_bytes > MAX_RESPONSE_BYTES:
        raise ResponseTooLargeError(
            f"the response's metadata and crops must total at most {MAX_RESPONSE_BYTES >> 20} MiB, "
            f"got at least {response_bytes:,} bytes; reduce top_k"
        )
    return response_bytes


def _reject_json_constant(constant: str) -> NoReturn:
    """Reject NaN and Infinity, which Python's parser accepts but JSON does not allow."""
    raise ValueError(f"{constant} is not a JSON value")


def validate_metadata(metadata_json: str) -> str:
    """Validate that `metadata_json` is empty, or a JSON object within the size limit."""
    if (byte_count := len(metadata_json.encode())) > MAX_METADATA_BYTES:
        raise InputError(
            f"metadata must have at most {MAX_METADATA_BYTES:,} bytes, got {byte_count:,}"
        )
    try:
        metadata = json.loads(metadata_json or "{}", parse_constant=_reject_json_constant)
    except ValueError, RecursionError:
        raise InputError("metadata must be a JSON object, got invalid JSON") from None
    if not isinstance(metadata, dict):
        raise InputError(f"metadata must be a JSON object, got {type(metadata).__name__}")
    return metadata_json


def validate_error_rate(error_rate: float, parameter: str) -> float:
    """Validate that an FPIR or FMR is in the open interval (0, 1)."""
    if not 0 < error_rate < 1:
        raise InputError(f"{parameter} must be > 0 and < 1, got {error_rate}")
    return error_rate


def validate_count(count: int, max_count: int, parameter: str) -> int:
    """Validate that `count` is in [1, `max_count`]."""
    if not 1 <= count <= max_count:
        raise InputError(f"{parameter} must be from 1 to {max_count:,}, got {count:,}")
    return count


def validate_enrollable(modality: Modality) -> Modality:
    """Validate that a gallery can hold templates of `modality`."""
    if not modality.is_enrollable:
        raise InputError(
            f"modality must be face, body or thermal, got {modality}, which is only for probes"
        )
    return modality
