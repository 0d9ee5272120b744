"""Calls that report a server's configuration and load."""

from standoff.calls.base import UnaryCall, convert_argument_errors, discard_response
from standoff.results import Info, Status
from standoff.v1 import reviews_pb2
from standoff.v1 import standoff_pb2 as pb


def build_get_info_call() -> UnaryCall[Info]:
    """Build a GetInfo call."""
    return UnaryCall(pb.GetInfoRequest(), Info.from_proto)


def build_get_status_call() -> UnaryCall[Status]:
    """Build a GetStatus call."""
    return UnaryCall(reviews_pb2.GetStatusRequest(), Status.from_proto)


@convert_argument_errors()
def build_remove_camera_call(gallery: str, camera: str) -> UnaryCall[None]:
    """Build a RemoveCamera call."""
    request = reviews_pb2.RemoveCameraRequest(gallery=gallery, camera=camera)
    return UnaryCall(request, discard_response)
