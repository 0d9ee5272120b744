"""Calls on retained matches: reviews, and the record of sightings."""

from datetime import datetime

from standoff.calls.base import Page, UnaryCall, convert_argument_errors, encode_timestamp
from standoff.errors import InvalidArgumentError
from standoff.results import Comparison, Review, ReviewSummary, SightingRecord
from standoff.v1 import reviews_pb2 as pb

_REVIEW_STATES = ("waiting", "confirmed", "rejected")


def _encode_review_state(state: str) -> pb.ReviewState.ValueType:
    if state not in _REVIEW_STATES:
        raise InvalidArgumentError(
            f"state must be one of {', '.join(_REVIEW_STATES)}, got {state!r}"
        )
    return pb.ReviewState.Value(f"REVIEW_STATE_{state.upper()}")


def _parse_review_page(response: pb.ListReviewsResponse) -> Page[list[Review]]:
    return [Review.from_proto(review) for review in response.reviews], response.next_page_token


@convert_argument_errors()
def build_list_reviews_call(
    gallery: str,
    *,
    state: str = "",
    subject_id: str = "",
    camera: str = "",
    since: datetime | None = None,
    until: datetime | None = None,
    subject_query: str = "",
    oldest_first: bool = False,
    page_token: int = 0,
    page_size: int = 0,
) -> UnaryCall[Page[list[Review]]]:
    """Build a ListReviews call for one page."""
    request = pb.ListReviewsRequest(
        gallery=gallery,
        state=_encode_review_state(state) if state else pb.REVIEW_STATE_UNSPECIFIED,
        subject_id=subject_id,
        camera=camera,
        since=encode_timestamp(since),
        until=encode_timestamp(until),
        subject_query=subject_query,
        oldest_first=oldest_first,
        page_token=page_token,
        page_size=page_size,
    )
    return UnaryCall(request, _parse_review_page)


@convert_argument_errors()
def build_get_review_call(gallery: str, review_id: int) -> UnaryCall[Comparison]:
    """Build a GetReview call."""
    request = pb.GetReviewRequest(gallery=gallery, review_id=review_id)
    return UnaryCall(request, Comparison.from_proto)


@convert_argument_errors()
def build_decide_review_call(
    gallery: str, review_id: int, state: str, note: str
) -> UnaryCall[Review]:
    """Build a DecideReview call that sets `state` to "confirmed" or "rejected"."""
    request = pb.DecideReviewRequest(
        gallery=gallery, review_id=review_id, state=_encode_review_state(state), note=note
    )
    return UnaryCall(request, lambda response: Review.from_proto(response.review))


@convert_argument_errors()
def build_summarize_reviews_call(gallery: str) -> UnaryCall[ReviewSummary]:
    """Build a SummarizeReviews call."""
    return UnaryCall(pb.SummarizeReviewsRequest(gallery=gallery), ReviewSummary.from_proto)


def _parse_sighting_page(response: pb.ListSightingsResponse) -> Page[list[SightingRecord]]:
    return list(map(SightingRecord.from_proto, response.sightings)), response.next_page_token


@convert_argument_errors()
def build_list_sightings_call(
    gallery: str,
    *,
    subject_id: str = "",
    subject_query: str = "",
    camera: str = "",
    since: datetime | None = None,
    until: datetime | None = None,
    oldest_first: bool = False,
    page_token: int = 0,
    page_size: int = 0,
) -> UnaryCall[Page[list[SightingRecord]]]:
    """Build a ListSightings call for one page."""
    request = pb.ListSightingsRequest(
        gallery=gallery,
        subject_id=subject_id,
        subject_query=subject_query,
        camera=camera,
        since=encode_timestamp(since),
        until=encode_timestamp(until),
        oldest_first=oldest_first,
        page_token=page_token,
        page_size=page_size,
    )
    return UnaryCall(request, _parse_sighting_page)
