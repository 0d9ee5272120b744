"""ListReviews, GetReview, DecideReview, SummarizeReviews and ListSightings."""

from standoff.v1 import reviews_pb2 as pb
from standoff_models.detection.people import Crop
from standoff_models.errors import InputError
from standoff_models.modalities import Modality
from standoff_server.converters import requests, responses, validation
from standoff_server.errors import ResourceExistsError
from standoff_server.middleware.context import RequestContext
from standoff_server.services.galleries import GalleryService
from standoff_server.store.audit import Involvement
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.store.repositories.matches import MatchQuery, ReviewState
from standoff_server.store.repositories.reviews import ReviewRecord
from standoff_server.store.repositories.sightings import StoredSighting
from standoff_server.store.store import Store

_MAX_NOTE_LENGTH = 2000
_MAX_COMPARISON_PHOTOS = 12
_DEFAULT_PAGE_SIZE = 100
_NUMBER_BY_STATE = {
    state: pb.ReviewState.Value(f"REVIEW_STATE_{state.name}") for state in ReviewState
}
_STATE_BY_NUMBER = {number: state for state, number in _NUMBER_BY_STATE.items()}


def _build_review(review: ReviewRecord) -> pb.Review:
    details = review.details
    recording = details.span if details.span and details.span.recording else None
    is_dated = recording and recording.get_unix_times()
    return pb.Review(
        id=review.id,
        subject_id=review.subject.name,
        time=responses.build_timestamp(review.time),
        camera=details.camera,
        modality=responses.get_modality_number(details.modality),
        score=details.score,
        false_match_probability=details.false_match_probability,
        extrapolated=details.extrapolated,
        photo_id=details.photo_id,
        state=_NUMBER_BY_STATE[review.state],
        reviewer=details.reviewer,
        note=details.note,
        decided_at=responses.build_timestamp(details.decided_at),
        expires_at=responses.build_timestamp(review.expires_at),
        gallery=review.gallery_name,
        recording=recording is not None,
        offset=recording.start if recording else None,
        recorded_at=responses.build_timestamp(
            recording.recorded_at if recording and is_dated else None
        ),
    )


def _build_sighting(sighting: StoredSighting) -> pb.SightingRecord:
    span = sighting.span
    start, end = span.get_unix_times() or (None, None)
    return pb.SightingRecord(
        id=sighting.id,
        subject_id=sighting.subject.name,
        camera=sighting.camera,
        start=responses.build_timestamp(start),
        end=responses.build_timestamp(end),
        rejected=sighting.rejected,
        recording=span.recording,
        start_offset=span.start if span.recording else None,
        end_offset=span.end if span.recording else None,
    )


def _parse_match_query(
    request: pb.ListReviewsRequest | pb.ListSightingsRequest, default_page_size: int
) -> MatchQuery:
    return MatchQuery(
        request.subject_id,
        validation.validate_length(request.subject_query, "subject_query"),
        request.camera,
        requests.parse_timestamp(request, "since"),
        requests.parse_timestamp(request, "until"),
        request.oldest_first,
        requests.parse_page_token(request.page_token),
        requests.parse_page_size(request.page_size, default_page_size),
    )


class ReviewHandlers:
    """An unknown `subject_id` gives an empty page, so a reviewer cannot test who is enrolled."""

    def __init__(self, store: Store, gallery_service: GalleryService) -> None:
        self._store, self._gallery_service = store, gallery_service

    def _select_galleries(self, gallery_name: str, context: RequestContext) -> list[GalleryRecord]:
        """Return the named gallery or, with no name, the key's galleries that retain reviews."""
        if gallery_name:
            return [self._gallery_service.get_gallery(gallery_name)]
        return [
            gallery
            for gallery in self._gallery_service.list_galleries()
            if gallery.review_seconds and context.key.can_access(gallery.name)
        ]

    def _audit_listed_reviews(self, page: list[ReviewRecord], context: RequestContext) -> None:
        """Log each listed subject under their own gallery, where a trace looks for them."""
        entries, commits = {context.audit_entry.gallery: context.audit_entry}, []
        for review in page:
            if review.gallery_name not in entries:
                entries[review.gallery_name] = context.create_audit_entry("")
            entries[review.gallery_name].add_subjects(
                Involvement.LISTED, [review.subject.pseudonym]
            )
        for gallery_name, entry in entries.items():
            if entry is not context.audit_entry:
                entry.gallery = gallery_name
                commits.append(self._store.audit.append_entry(entry))
        for commit in commits:
            commit.result()

    def list_reviews(
        self, request: pb.ListReviewsRequest, context: RequestContext
    ) -> pb.ListReviewsResponse:
        if request.state and request.state not in _STATE_BY_NUMBER:
            raise InputError(f"state must be a value of the ReviewState enum, got {request.state}")
        query = _parse_match_query(request, _DEFAULT_PAGE_SIZE)
        galleries = self._select_galleries(request.gallery, context)
        with self._store.database.begin_read() as connection:
            page, next_page_token = self._store.reviews.list_reviews(
                connection, galleries, query, _STATE_BY_NUMBER.get(request.state)
            )
        self._audit_listed_reviews(page, context)
        return pb.ListReviewsResponse(
            reviews=map(_build_review, page), next_page_token=next_page_token
        )

    def list_sightings(
        self, request: pb.ListSightingsRequest, context: RequestContext
    ) -> pb.ListSightingsResponse:
        query = _parse_match_query(request, validation.MAX_PAGE_SIZE)
        gallery = self._gallery_service.get_gallery(request.gallery)
        with self._store.database.begin_read() as connection:
            page, next_page_token = self._store.sightings.list_sightings(connection, gallery, query)
        pseudonyms = [sighting.subject.pseudonym for sighting in page]
        context.audit_entry.add_subjects(Involvement.LISTED, pseudonyms)
        return pb.ListSightingsResponse(
            sightings=map(_build_sighting, page), next_page_token=next_page_token
        )

    def get_review(
        self, request: pb.GetReviewRequest, context: RequestContext
    ) -> pb.GetReviewResponse:
        """Return a review with its probe crop, the matched photo, and the newest other photos."""
        gallery = self._gallery_service.get_gallery(request.gallery)
        with self._store.database.begin_read() as connection:
            review = self._store.reviews.get_review(connection, gallery, request.review_id)
            subject, details = review.subject, review.details
            is_body = details.modality == Modality.BODY
            photos = sorted(
                (photo for photo in reversed(subject.photos) if not photo.imported),
                key=lambda photo: (
                    photo.id != details.photo_id,
                    (photo.kind == Modality.BODY) != is_body,
                ),
            )
            photo_ids = [photo.id for photo in photos[:_MAX_COMPARISON_PHOTOS]]
            crops = self._store.vault.get_values(connection, photo_ids)
            picture = self._store.reviews.get_picture(connection, review)
        context.audit_entry.camera = details.camera
        context.audit_entry.add_subjects(Involvement.REVIEWED, [subject.pseudonym])
        if crops or picture:
            context.audit_entry.add_subjects(Involvement.CROP, [subject.pseudonym])
        return pb.GetReviewResponse(
            review=_build_review(review),
            picture=picture,
            photos=[
                pb.PhotoCrop(photo_id=photo_id, crop=Crop.from_bytes(crops[photo_id]).jpeg)
                for photo_id in photo_ids
                if photo_id in crops
            ],
            metadata_json=subject.metadata,
        )

    def decide_review(
        self, request: pb.DecideReviewRequest, context: RequestContext
    ) -> pb.DecideReviewResponse:
        """Confirm or reject a match. Repeating the same decision succeeds without a change."""
        state = _STATE_BY_NUMBER.get(request.state)
        if state is None or state is ReviewState.WAITING:
            raise InputError(f"state must be confirmed or rejected, got {state or request.state}")
        note = validation.validate_length(request.note, "note", _MAX_NOTE_LENGTH)
        gallery = self._gallery_service.get_gallery(request.gallery)
        store, audit_entry, reviewer = self._store, context.audit_entry, context.key.name
        # Writes are serialized across replicas, so only one decision finds the review waiting.
        with store.begin_change(audit_entry, erases=state is ReviewState.REJECTED) as connection:
            review = store.reviews.get_review(connection, gallery, request.review_id)
            details = review.details
            if review.state is ReviewState.WAITING:
                review = store.reviews.record_decision(connection, review, state, reviewer, note)
            elif (review.state, details.reviewer, details.note) != (state, reviewer, note):
                message = f"this match has been {review.state} already, by {details.reviewer!r}"
                raise ResourceExistsError(message, "ALREADY_DECIDED")
            audit_entry.outcome, audit_entry.camera = state.value, details.camera
            audit_entry.add_subjects(Involvement.REVIEWED, [review.subject.pseudonym])
        return pb.DecideReviewResponse(review=_build_review(review))

    def summarize_reviews(
        self, request: pb.SummarizeReviewsRequest, context: RequestContext
    ) -> pb.SummarizeReviewsResponse:
        """Count each camera's reviews by state."""
        galleries = self._select_galleries(request.gallery, context)
        with self._store.database.begin_read() as connection:
            camera_counts = [
                (gallery.name, counts)
                for gallery in galleries
                for counts in self._store.reviews.count_reviews_by_camera(connection, gallery)
            ]
        return pb.SummarizeReviewsResponse(
            cameras=[
                pb.CameraReviews(
                    camera=counts.camera,
                    waiting=counts.by_state[ReviewState.WAITING],
                    confirmed=counts.by_state[ReviewState.CONFIRMED],
                    rejected=counts.by_state[ReviewState.REJECTED],
                    last_match_at=responses.build_timestamp(counts.last_match_at),
                    gallery=gallery_name,
                )
                for gallery_name, counts in camera_counts
            ]
        )
