"""Routes that create, read and delete a console session."""

from http import HTTPStatus

from fastapi import APIRouter, Request
from starlette.responses import Response

from standoff.results import Key
from standoff_server.http.dispatch import build_caller_info, parse_bearer_token
from standoff_server.http.errors import RequestRejectedError
from standoff_server.http.serialization import build_json_response, build_schema_type
from standoff_server.store.repositories.api_keys import ApiKeyRecord

router = APIRouter(prefix="/v1/session", tags=["Session"])


def _build_key_response(key: ApiKeyRecord) -> Response:
    return build_json_response(
        Key(
            key.name,
            list(key.roles),
            list(key.galleries),
            key.rate_limit,
            key.revoked,
            list(key.deleted_galleries),
        )
    )


@router.post("", operation_id="sign_in", response_model=build_schema_type(Key))
async def sign_in(request: Request) -> Response:
    """Exchange the Authorization header's key for a session cookie."""
    if not (secret := parse_bearer_token(request)):
        message = "signing in requires an API key in the Authorization header"
        raise RequestRejectedError(HTTPStatus.UNAUTHORIZED, "UNAUTHENTICATED", message)
    key = await request.app.state.dispatcher.audit_sign_in(build_caller_info(request))
    response = _build_key_response(key)
    request.app.state.sessions.create_session(request, response, key.name, secret)
    return response


@router.get("", operation_id="get_session", response_model=build_schema_type(Key) | None)
async def get_session(request: Request) -> Response:
    """Get the permissions of the caller's key, or null if the request has no credentials."""
    caller = build_caller_info(request)
    if not caller.secret:
        return build_json_response(None)
    key = await request.app.state.dispatcher.authenticate_caller("SignIn", caller)
    return _build_key_response(key)


@router.delete("", operation_id="sign_out", status_code=HTTPStatus.NO_CONTENT)
async def sign_out(request: Request) -> Response:
    """Delete the cookie's session."""
    response = Response(status_code=HTTPStatus.NO_CONTENT)
    request.app.state.sessions.delete_session(request, response)
    return response
