"""CreateKey, ListKeys and RevokeKey."""

from standoff.v1 import standoff_pb2 as pb
from standoff_server.middleware.context import RequestContext
from standoff_server.services.api_keys import ApiKeyService
from standoff_server.store.repositories.api_keys import ApiKeyRecord


class KeyHandlers:
    def __init__(self, key_service: ApiKeyService) -> None:
        self._key_service = key_service

    def create_key(
        self, request: pb.CreateKeyRequest, context: RequestContext
    ) -> pb.CreateKeyResponse:
        message = request.key
        key = ApiKeyRecord(
            message.name, tuple(message.roles), tuple(message.galleries), message.rate_limit
        )
        return pb.CreateKeyResponse(secret=self._key_service.create_key(key, context.audit_entry))

    def list_keys(
        self, request: pb.ListKeysRequest, context: RequestContext
    ) -> pb.ListKeysResponse:
        keys = self._key_service.list_keys()
        return pb.ListKeysResponse(keys=[pb.Key(**vars(key)) for key in keys])

    def revoke_key(
        self, request: pb.RevokeKeyRequest, context: RequestContext
    ) -> pb.RevokeKeyResponse:
        self._key_service.revoke_key(request.name, context.audit_entry)
        return pb.RevokeKeyResponse()
