"""RenderPreview."""

from standoff.v1 import standoff_pb2 as pb
from standoff_server.jobs.preview import render_preview
from standoff_server.middleware.authorization import authorize_key
from standoff_server.middleware.context import RequestContext


async def handle_render_preview(
    request: pb.RenderPreviewRequest, context: RequestContext
) -> pb.RenderPreviewResponse:
    """Convert an image file to a JPEG. It requires the enroll role or the match role."""
    authorize_key(context.key, "enroll" if "enroll" in context.key.roles else "match")
    return await context.run_job(render_preview, request.encoded)
