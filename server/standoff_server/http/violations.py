"""Messages for invalid request fields, so that the API does not expose pydantic's wording."""

from collections.abc import Mapping
from typing import Any

# By pydantic's error type, or else by its first word. Placeholders are keys of the error's context.
_REQUIREMENTS = {
    "missing": "is required",
    "extra_forbidden": "is not a known field",
    "json_invalid": "must be valid JSON",
    "literal_error": "must be one of {expected}",
    "greater_than_equal": "must be >= {ge}",
    "less_than": "must be < {lt}",
    "less_than_equal": "must be <= {le}",
    "value_error": "{error}",  # raised by a validator in `parameters`
    "string_unicode": "must be valid Unicode",
    "timezone_aware": "must have a time zone, as in 2030-01-31T09:00:00Z",
    "datetime": "must be an ISO 8601 time with a zone, as in 2030-01-31T09:00:00Z",
    "bool": "must be true or false",
    "int": "must be an integer",
    "float": "must be a number",
    "string": "must be a string",
    "list": "must be an array",
    "dict": "must be a JSON object",
    "model": "must be a JSON object, with Content-Type: application/json",
}


def describe_violation(violation: Mapping[str, Any]) -> str:
    """Return a message that names the field of a validation error, and what it must be.

    The value is omitted, because it may be personal data.
    """
    error_type = violation["type"]
    requirement = _REQUIREMENTS.get(error_type) or _REQUIREMENTS.get(
        error_type.partition("_")[0], "has an invalid value"
    )
    # The location starts with "body", "query" or "path". That of a JSON error ends with an offset.
    location = violation["loc"][1:] if error_type != "json_invalid" else ()
    field_name = ".".join(map(str, location)) or "the request body"
    return f"{field_name} {requirement.format_map(violation.get('ctx', {}))}"
