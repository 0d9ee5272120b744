"""The health and reflection services, which require no API key.

gRPC has one request size limit for a whole port. Each of these services therefore reads one
request at a time, so that unauthenticated callers cannot exhaust memory.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from standoff_server.rpc.methods import GrpcContext

_MAX_REQUEST_BYTES = 4096
_READ_TIMEOUT_SECONDS = 2.0  # Other callers wait for the read lock for up to this long.


class _SerialRequestReader:
    """Reads one service's requests under a lock, with a timeout and a size limit."""

    def __init__(self, request_class: Any) -> None:
        self._request_class, self._read_lock = request_class, asyncio.Lock()

    async def iter_requests(self, context: GrpcContext) -> AsyncIterator[Any]:
        while True:
            try:
                async with self._read_lock, asyncio.timeout(_READ_TIMEOUT_SECONDS):
                    content = await context.read()
            except TimeoutError:
                message = f"no request was received within {_READ_TIMEOUT_SECONDS:g} seconds"
                await context.abort(grpc.StatusCode.UNAVAILABLE, message)
            if not isinstance(content, bytes):
                return
            if len(content) > _MAX_REQUEST_BYTES:
                message = f"request size must be <= {_MAX_REQUEST_BYTES} bytes, got {len(content)}"
                del content
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, message)
            yield self._request_class.FromString(content)


def _serialize_response(response: Any) -> bytes:
    content: bytes = response.SerializeToString()
    return content


def create_health_handler(health_servicer: Any) -> Any:
    """Return a generic gRPC handler that serves `health_servicer`."""
    reader = _SerialRequestReader(health_pb2.HealthCheckRequest)

    async def check_health(_: object, context: GrpcContext) -> Any:
        request = await anext(reader.iter_requests(context), health_pb2.HealthCheckRequest())
        return await health_servicer.Check(request, context)

    async def watch_health(_: object, context: GrpcContext) -> None:
        request = await anext(reader.iter_requests(context), health_pb2.HealthCheckRequest())
        await health_servicer.Watch(request, context)

    methods: dict[str, Any] = {
        "Check": grpc.stream_unary_rpc_method_handler(check_health, None, _serialize_response),
        "Watch": grpc.stream_stream_rpc_method_handler(watch_health, None, _serialize_response),
    }
    return grpc.method_handlers_generic_handler(health.SERVICE_NAME, methods)


def create_reflection_handler(service_names: Sequence[str]) -> Any:
    """Return a generic gRPC handler that describes `service_names`, health and reflection."""
    reader = _SerialRequestReader(reflection_pb2.ServerReflectionRequest)
    servicer = reflection.aio.ReflectionServicer(
        (*service_names, health.SERVICE_NAME, reflection.SERVICE_NAME)
    )

    async def describe_services(_: object, context: GrpcContext) -> None:
        async for response in servicer.ServerReflectionInfo(reader.iter_requests(context), context):
            await context.write(response)

    method: Any = grpc.stream_stream_rpc_method_handler(
        describe_services, None, _serialize_response
    )
    return grpc.method_handlers_generic_handler(
        reflection.SERVICE_NAME, {"ServerReflectionInfo": method}
    )
