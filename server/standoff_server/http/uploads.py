"""The three encodings of a request with images: a multipart form, JSON with base64, or a raw body.

A route declares one form model, whose `bytes` fields are files. Any other field may also be a
query parameter, which is the only way to pass it beside a raw body.
"""

import base64
import json
import re
from collections import defaultdict
from typing import Annotated, Any, get_origin

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError

from standoff.arrays import MAX_MESSAGE_BYTES
from standoff_server.http import bodies, multipart
from standoff_server.http.errors import build_invalid_argument_error

BINARY_SCHEMA = {"type": "string", "format": "binary"}
_BASE64_SCHEMA = {"type": "string", "format": "byte", "contentEncoding": "base64"}
_DEFAULT_FILE_FIELD = "image"  # of a raw body, and of an unnamed part
_FILE_TYPES = (bytes, list[bytes])
_MAX_JSON_UPLOAD_BYTES = 64 * 2**20  # JSON is parsed on the event loop.
_MAX_JSON_VALUES = 100_000  # A parsed value takes about 20 times the memory of its text.
_DATA_URL_PREFIX = re.compile(r"data:[^,]{0,100};base64,")
_URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")

# Each field's name and value: bytes from a form or a raw body, or else a parsed JSON value.
type UploadFields = list[tuple[str, Any]]


# Text fields that a JSON body may give as a value of their `contentSchema`.
JsonObject = Annotated[str, Field(json_schema_extra={"contentSchema": {"type": "object"}})]
JsonNumbers = Annotated[
    str, Field(json_schema_extra={"contentSchema": {"type": "array", "items": {"type": "number"}}})
]


def _get_media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def get_max_bytes(request: Request) -> int:
    """Return the size limit of an upload, which depends on its encoding."""
    is_json = _get_media_type(request) == "application/json"
    return _MAX_JSON_UPLOAD_BYTES if is_json else MAX_MESSAGE_BYTES


def _parse_json_fields(body: bytes) -> UploadFields:
    if body.count(b",") + body.count(b"[") + body.count(b"{") > _MAX_JSON_VALUES:
        raise build_invalid_argument_error(f"a JSON body must have <= {_MAX_JSON_VALUES:,} values")
    try:
        document = json.loads(body)
    except ValueError, RecursionError:
        raise build_invalid_argument_error("the request body must be valid JSON") from None
    if not isinstance(document, dict):
        raise build_invalid_argument_error("the request body must be a JSON object")
    return [(name, value) for name, value in document.items() if value is not None]


async def read_fields(request: Request, max_bytes: int) -> UploadFields:
    """Read the body in the encoding that its Content-Type names. Any other type is a raw body."""
    media_type = _get_media_type(request)
    if media_type == "multipart/form-data":
        parts = await multipart.read_parts(request, max_bytes)
        return [(name or _DEFAULT_FILE_FIELD, content) for name, content in parts]
    body = await bodies.read_body(request, max_bytes)
    if media_type == "application/json":
        return _parse_json_fields(body)
    return [(_DEFAULT_FILE_FIELD, body)] if body else []


def _decode_file(name: str, value: Any) -> bytes:
    """Return a file's content. In JSON it is base64, with optional line breaks and data URL."""
    if isinstance(value, bytes):
        return value
    message = f"{name} must be a file's content in base64"
    if not isinstance(value, str):
        raise build_invalid_argument_error(message)
    prefix = _DATA_URL_PREFIX.match(value)
    try:
        encoded = value[prefix.end() if prefix else 0 :].encode("ascii")
        encoded = encoded.translate(_URL_SAFE_ALPHABET, b"\r\n")
        return base64.b64decode(encoded + b"=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise build_invalid_argument_error(message) from None


def _decode_text(name: str, value: Any, *, is_json_text: bool) -> Any:
    """Return a field that is not a file. With `is_json_text`, an array or object is serialized."""
    try:
        if isinstance(value, dict | list) and is_json_text:
            value = json.dumps(value)
        if isinstance(value, bytes | str) and len(value) > bodies.MAX_JSON_BYTES:
            raise build_invalid_argument_error(f"{name} must be <= {bodies.MAX_JSON_BYTES:,} bytes")
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise build_invalid_argument_error(f"{name} must be UTF-8 text, got a file") from None
    except RecursionError:
        raise build_invalid_argument_error(f"{name} is nested too deeply") from None


def parse_form[Form: BaseModel](request: Request, form_type: type[Form]) -> Form:
    """Validate the fields of the request's body and query as a `form_type`."""
    values_by_name: dict[str, list[Any]] = defaultdict(list)
    for name, value in (*request.state.upload_fields, *request.query_params.multi_items()):
        if name not in form_type.model_fields:
            raise build_invalid_argument_error(f"{name} is not a known field")
        field = form_type.model_fields[name]
        if field.annotation in _FILE_TYPES:
            files = value if isinstance(value, list) else [value]
            values_by_name[name] += [_decode_file(name, file) for file in files]
        elif (text := _decode_text(name, value, is_json_text=bool(field.json_schema_extra))) != "":
            values_by_name[name].append(text)
    request.state.upload_fields = None  # Free the base64 text.
    arguments: dict[str, Any] = {}
    for name, values in values_by_name.items():
        if get_origin(form_type.model_fields[name].annotation) is list:
            arguments[name] = values
        elif len(values) == 1:
            arguments[name] = values[0]
        else:
            raise build_invalid_argument_error(f"{name} must have 1 value, got {len(values)}")
    try:
        return form_type.model_validate(arguments)
    except ValidationError as error:
        violations = error.errors(include_input=False)
    raise RequestValidationError([item | {"loc": ("body", *item["loc"])} for item in violations])


def describe_form(form_type: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI `requestBody` and query `parameters` of a route that takes `form_type`."""
    schema = form_type.model_json_schema()
    form_fields, json_fields, parameters = {}, {}, []
    for name, field_schema in schema["properties"].items():
        # Generated clients would send a default in both the query and the body.
        field_schema.pop("default", None)
        del field_schema["title"]
        json_schema = field_schema.pop("contentSchema", {})
        annotation = form_type.model_fields[name].annotation
        if annotation == list[bytes]:
            field_schema["items"] = BINARY_SCHEMA
            one_or_many = [_BASE64_SCHEMA, {"type": "array", "items": _BASE64_SCHEMA}]
            json_fields[name] = {"oneOf": one_or_many, "description": field_schema["description"]}
        elif annotation is bytes:
            json_fields[name] = field_schema | _BASE64_SCHEMA
        else:
            json_fields[name] = field_schema | json_schema
            parameters.append({"name": name, "in": "query", "schema": field_schema})
        form_fields[name] = field_schema
    json_title = schema["title"].replace("Form", "Json")
    content = {
        "multipart/form-data": {"schema": schema | {"properties": form_fields}},
        "application/json": {"schema": schema | {"properties": json_fields, "title": json_title}},
        "application/octet-stream": {"schema": BINARY_SCHEMA},
    }
    return {"requestBody": {"required": True, "content": content}, "parameters": parameters}
