"""JSON serialization of the SDK's result objects, and the OpenAPI schemas of that JSON."""

import base64
import dataclasses
import json
from datetime import datetime
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import ConfigDict, Field, create_model
from starlette.responses import Response

from standoff.results import Box

_JSON_TYPES: dict[Any, Any] = {
    bytes: Annotated[str, Field(json_schema_extra={"contentEncoding": "base64"})],
    Box: Annotated[list[float], Field(description="x, y, width, height")],
}


def _convert_to_json(value: Any) -> Any:
    """Convert a value that `json` cannot serialize: a datetime, bytes, an array or a dataclass."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, np.ndarray):
        return value.tolist()
    return vars(value)


def build_json_response(value: Any, status: int = 200) -> Response:
    """Serialize `value` as a JSON response. Non-finite numbers become strings."""
    try:
        text = json.dumps(value, default=_convert_to_json, allow_nan=False)
    except ValueError:  # Stored metadata may hold a number outside the float range, such as 1e999.
        text = json.dumps(
            json.loads(json.dumps(value, default=_convert_to_json), parse_constant=str)
        )
    return Response(text, status, media_type="application/json")


@cache
def build_schema_type(result_type: Any) -> Any:
    """Return a pydantic-compatible type that describes the JSON form of `result_type`."""
    if result_type in _JSON_TYPES:
        return _JSON_TYPES[result_type]
    if dataclasses.is_dataclass(result_type):
        assert isinstance(result_type, type)
        fields: Any = {
            name: (build_schema_type(field_type), ...)
            for name, field_type in get_type_hints(result_type).items()
        }
        return create_model(result_type.__name__, __config__=ConfigDict(extra="forbid"), **fields)
    origin, type_arguments = get_origin(result_type), get_args(result_type)
    if np.ndarray in (origin, get_origin(getattr(origin, "__value__", None))):
        return list[Any]
    if origin in (Union, UnionType):
        return Union[tuple(map(build_schema_type, type_arguments))]  # noqa: UP007
    return (
        origin[tuple(map(build_schema_type, type_arguments))]
        if origin in (list, dict)
        else result_type
    )
