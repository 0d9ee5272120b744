"""Detect."""

from standoff.v1 import standoff_pb2 as pb
from standoff_server.converters import requests, validation
from standoff_server.jobs.detection import detect_people
from standoff_server.middleware.authorization import authorize_key
from standoff_server.middleware.context import RequestContext


async def handle_detect(request: pb.DetectRequest, context: RequestContext) -> pb.DetectResponse:
    """Locate the people in an image, without searching a gallery."""
    modality = validation.validate_enrollable(requests.parse_modality(request.modality))
    if request.include_templates:
        authorize_key(context.key, "export")
    return await context.run_job(detect_people, request.image, modality, request.include_templates)
