"""Calls the Watch RPC directly, for tests of what the SDK's frame sampling would hide."""

import grpc

from standoff.inputs import build_image_message
from standoff.v1 import watch_pb2, watch_pb2_grpc
from tests.support import ADMIN_KEY


def build_requests(frames, interval=0.1, **fields):
    return [
        watch_pb2.WatchRequest(frame=build_image_message(frame), time=index * interval, **fields)
        for index, frame in enumerate(frames)
    ]


def iter_responses(server, requests, gallery="staff", key=ADMIN_KEY, **settings):
    """Stream `requests` with the given `WatchSettings` fields, and yield the responses."""
    base_request = watch_pb2.WatchRequest(gallery=gallery, settings=settings)

    def iter_requests():
        for request in requests:
            request.MergeFrom(base_request)
            yield request

    with grpc.insecure_channel(server.address) as channel:
        stub = watch_pb2_grpc.WatchServiceStub(channel)
        yield from stub.Watch(iter_requests(), metadata=[("authorization", f"Bearer {key}")])


def call_watch(server, requests, gallery="staff", key=ADMIN_KEY, **settings):
    return list(iter_responses(server, requests, gallery, key, **settings))


def list_sightings(responses, *, final=True):
    sightings = (item for response in responses for item in response.sightings)
    return sorted((item for item in sightings if item.final == final), key=lambda item: item.start)


def list_subject_ids(responses):
    """Return the subject of each final sighting, or "" for one with no match."""
    return [sighting.match.subject_id for sighting in list_sightings(responses)]


def list_warning_reasons(responses):
    return [warning.reason for response in responses for warning in response.warnings]
