"""Routes for retained matches: reviews, and the record of sightings."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Query, Request, Response
from pydantic import Field
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse

from standoff import csv_export
from standoff.calls import reviews
from standoff.calls.base import Page
from standoff.results import Comparison, Review, ReviewSummary, SightingRecord
from standoff_server.errors import CallError
from standoff_server.http.dispatch import create_router, describe_route, dispatch_call, serve_call
from standoff_server.http.parameters import (
    EventFilters,
    PagedEventFilters,
    PathId,
    PathName,
    StrictRequestModel,
)
from standoff_server.http.serialization import build_json_response

router = create_router("Reviews")
_REVIEW_PATH = "/galleries/{gallery}/reviews/{review_id}"
_EXPORT_PAGE_SIZE = 1000
_MAX_EXPORT_RETRIES = 10  # for each page; the response has begun, so the client cannot retry
_EXPORT_RETRY_SECONDS = 1


@dataclass(frozen=True)
class ReviewPage:
    reviews: list[Review]
    next_page_token: int


@dataclass(frozen=True)
class SightingPage:
    sightings: list[SightingRecord]
    next_page_token: int


class MatchFilters(EventFilters):
    subject_query: str = Field("", description="Words that the id or metadata must contain.")


class PagedMatchFilters(MatchFilters, PagedEventFilters):
    oldest_first: bool = False


class ReviewFilters(PagedMatchFilters):
    state: Literal["", "waiting", "confirmed", "rejected"] = ""


class DecideReviewBody(StrictRequestModel):
    note: str = Field("", description="Up to 2,000 characters.")


@router.get("/galleries/{gallery}/reviews", **describe_route("ListReviews", ReviewPage))
async def list_reviews(
    request: Request, gallery: PathName, filters: Annotated[ReviewFilters, Query()]
) -> Response:
    """List one page of reviews, newest first, without images. Requires the review role."""
    call = reviews.build_list_reviews_call(gallery, **dict(filters))
    return build_json_response(ReviewPage(*await dispatch_call(request, call)))


@router.get(
    "/galleries/{gallery}/review-summary", **describe_route("SummarizeReviews", ReviewSummary)
)
async def summarize_reviews(request: Request, gallery: PathName) -> Response:
    """Count the reviews by state, in total and for each camera. Requires the review role."""
    return await serve_call(request, reviews.build_summarize_reviews_call(gallery))


@router.get("/reviews", **describe_route("ListReviews", ReviewPage))
async def list_all_reviews(
    request: Request, filters: Annotated[ReviewFilters, Query()]
) -> Response:
    """List one page of the reviews of all of the key's galleries. Requires the review role."""
    return await list_reviews(request, "", filters)


@router.get("/review-summary", **describe_route("SummarizeReviews", ReviewSummary))
async def summarize_all_reviews(request: Request) -> Response:
    """Count the reviews of all of the key's galleries. Requires the review role."""
    return await summarize_reviews(request, "")


@router.get(_REVIEW_PATH, **describe_route("GetReview", Comparison))
async def get_review(request: Request, gallery: PathName, review_id: PathId) -> Response:
    """Get a review with the probe's crop and the subject's crops. Requires the review role."""
    return await serve_call(request, reviews.build_get_review_call(gallery, review_id))


@router.post(_REVIEW_PATH + "/confirm", **describe_route("DecideReview", Review))
async def confirm_review(
    request: Request, gallery: PathName, review_id: PathId, body: DecideReviewBody | None = None
) -> Response:
    """Confirm the match. The first decision is final. Requires the review role."""
    note = body.note if body else ""
    call = reviews.build_decide_review_call(gallery, review_id, "confirmed", note)
    return await serve_call(request, call)


@router.post(_REVIEW_PATH + "/reject", **describe_route("DecideReview", Review))
async def reject_review(
    request: Request, gallery: PathName, review_id: PathId, body: DecideReviewBody | None = None
) -> Response:
    """Mark the match as false, and erase its probe crop. Requires the review role."""
    note = body.note if body else ""
    call = reviews.build_decide_review_call(gallery, review_id, "rejected", note)
    return await serve_call(request, call)


@router.get("/galleries/{gallery}/sightings", **describe_route("ListSightings", SightingPage))
async def list_sightings(
    request: Request, gallery: PathName, filters: Annotated[PagedMatchFilters, Query()]
) -> Response:
    """List one page of the record of sightings, newest first. Requires the review role."""
    call = reviews.build_list_sightings_call(gallery, **dict(filters))
    return build_json_response(SightingPage(*await dispatch_call(request, call)))


@router.get(
    "/galleries/{gallery}/sightings.csv",
    **describe_route("ListSightings", bytes, media_type="text/csv"),
)
async def export_sightings(
    request: Request, gallery: PathName, filters: Annotated[MatchFilters, Query()]
) -> Response:
    """Stream all matching sightings as CSV, oldest first. Requires the review role."""

    async def fetch_page(page_token: int) -> Page[list[SightingRecord]]:
        call = reviews.build_list_sightings_call(
            gallery,
            **dict(filters),
            oldest_first=True,
            page_token=page_token,
            page_size=_EXPORT_PAGE_SIZE,
        )
        retry_count = _MAX_EXPORT_RETRIES if page_token else 0
        for _ in range(retry_count):
            try:
                return await dispatch_call(request, call)
            except CallError as error:
                if error.status != "RESOURCE_EXHAUSTED":
                    raise
            await asyncio.sleep(_EXPORT_RETRY_SECONDS)
        return await dispatch_call(request, call)

    async def iter_csv_text(sightings: list[SightingRecord], page_token: int) -> AsyncIterator[str]:
        yield csv_export.SIGHTINGS_HEADER + csv_export.format_sighting_rows(sightings)
        # Any other error aborts the connection, so that the client discards the partial file.
        with suppress(ClientDisconnect):
            while page_token:
                sightings, page_token = await fetch_page(page_token)
                yield csv_export.format_sighting_rows(sightings)

    return StreamingResponse(
        iter_csv_text(*await fetch_page(0)),
        headers={"Content-Disposition": 'attachment; filename="sightings.csv"'},
        media_type="text/csv",
    )
