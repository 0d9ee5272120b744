"""Enrollment of one subject's rows, sent together so that the server compares their photos."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from standoff.errors import AlreadyExistsError, InvalidArgumentError, StandoffError
from standoff.inputs import Clip, Frame, read_clip
from standoff.results import Enrollment, PhotoResult
from standoff.watchlist.rows import WatchlistRow, is_clip_name

type EnrollFunction = Callable[..., Enrollment]  # `Client.enroll`, bound to all but the photos

# The limits of one call. The server compares later calls' photos with those already stored.
_MAX_CALL_IMAGES, _MAX_CALL_BYTES = 64, 64 * 2**20
_HINT_BY_REASON = {
    "MISFILED": " (if it is right, pass --insist)",
    "SEVERAL_PEOPLE": " (if it is right, pass --insist)",
    "SEVERAL_FACES": " (a list gives one in a column named box: x y width height)",
}


@dataclass(frozen=True)
class RowResult:
    """The result of enrolling one row."""

    row: WatchlistRow
    status: str  # "enrolled", "duplicate", "refused" or "expired"
    reason: str = ""  # why the row was not enrolled, or why it is flagged for review
    digest: str = ""  # SHA-256 of the file; empty if it was not read
    photo_ids: Sequence[int] = ()  # several for a clip
    matched_subject_id: str | None = None


@dataclass(frozen=True)
class _Upload:
    """A row whose file has been read."""

    index: int  # among the subject's rows
    row: WatchlistRow
    digest: str
    content: Frame | Clip
    image_count: int
    byte_count: int


def _read_upload(index: int, row: WatchlistRow) -> _Upload:
    data = row.read_image()
    digest = hashlib.sha256(data).hexdigest()
    if not is_clip_name(row.image):
        return _Upload(index, row, digest, Frame(data, row.box), 1, len(data))
    frames = [np.asarray(frame) for frame in read_clip(data).frames]
    clip = Clip([Frame(frame, row.box) for frame in frames])
    return _Upload(index, row, digest, clip, len(frames), sum(frame.nbytes for frame in frames))


def _refuse_upload(upload: _Upload, error: StandoffError) -> RowResult:
    reason = f"{error}{_HINT_BY_REASON.get(error.reason, '')}"
    return RowResult(upload.row, "refused", reason, upload.digest)


def _describe_notes(photo: PhotoResult) -> Iterator[str]:
    """Yield what is worth reviewing about an enrolled `photo`, or about its refused body."""
    if photo.status == "refused":
        yield f"its body was not enrolled: {photo.message}"
    if photo.contradicts_subject:
        yield "it does not look like the subject's other photos"
    if photo.matches_subject_id:
        yield f"it also matches subject {photo.matches_subject_id}"


def _build_row_result(
    uploads: Sequence[_Upload], index: int, enrollment: Enrollment, *, is_stored: bool
) -> RowResult:
    """Summarize the results of `uploads[index]`. Unless `is_stored`, a conflict is a refusal."""
    upload = uploads[index]
    results = [photo for photo in enrollment.photos if photo.input_index == index]
    photos = [photo for photo in results if photo.modality == results[0].modality]
    matched_id = next(filter(None, (photo.matches_subject_id for photo in photos)), None)
    if not is_stored or all(photo.status == "refused" for photo in photos):
        photo = next((photo for photo in photos if photo.message), photos[0])
        message = photo.message or "the subject's other photos were refused"
        if photo.conflicting_input_index is not None:
            other_image = uploads[photo.conflicting_input_index].row.image
            message = f"it shows another person than {other_image}"
        hint = _HINT_BY_REASON.get(photo.reason or photo.conflict, "")
        return RowResult(upload.row, "refused", message + hint, upload.digest, (), matched_id)
    is_new = any(photo.status == "enrolled" for photo in results)
    described = [photo for photo in results if photo.status != "refused" or photo not in photos]
    notes = dict.fromkeys(note for photo in described for note in _describe_notes(photo))
    return RowResult(
        upload.row,
        "enrolled" if is_new else "duplicate",
        "; ".join(notes),
        upload.digest,
        [photo.photo_id for photo in photos if photo.photo_id],
        matched_id,
    )


def _send_uploads(enroll: EnrollFunction, uploads: Sequence[_Upload]) -> list[RowResult]:
    """Enroll `uploads` in one call. If that refuses them all, find each one's reason."""
    contents = [upload.content for upload in uploads]
    try:
        enrollment, is_stored = enroll(contents), True
    except (InvalidArgumentError, AlreadyExistsError) as error:
        if error.reason not in ("MISFILED", "SEVERAL_PEOPLE"):
            return [_explain_refusal(enroll, upload, error, len(uploads)) for upload in uploads]
        try:
            enrollment = enroll(contents, dry_run=True, insist=True, with_body=False)
            is_stored = False
        except InvalidArgumentError:
            return [_refuse_upload(upload, error) for upload in uploads]
    return [
        _build_row_result(uploads, index, enrollment, is_stored=is_stored)
        for index in range(len(uploads))
    ]


def _explain_refusal(
    enroll: EnrollFunction, upload: _Upload, call_error: StandoffError, upload_count: int
) -> RowResult:
    """Refuse `upload` with its own error, since a failed call reports only one."""
    if upload_count > 1:
        try:
            enroll([upload.content], dry_run=True, with_body=False)
        except InvalidArgumentError as error:
            return _refuse_upload(upload, error)
    return _refuse_upload(upload, call_error)


def enroll_rows(enroll: EnrollFunction, rows: Sequence[WatchlistRow]) -> list[RowResult]:
    """Enroll one subject's `rows` in as few calls as fit, and return a result for each."""
    results: dict[int, RowResult] = {}
    batch: list[_Upload] = []

    def send_batch() -> None:
        indices = [upload.index for upload in batch]
        results.update(zip(indices, _send_uploads(enroll, batch), strict=True))
        batch.clear()

    for index, row in enumerate(rows):
        try:
            upload = _read_upload(index, row)
        except StandoffError as error:  # Includes a clip without the `video` extra.
            results[index] = RowResult(row, "refused", str(error))
            continue
        if batch and (
            sum(item.image_count for item in (*batch, upload)) > _MAX_CALL_IMAGES
            or sum(item.byte_count for item in (*batch, upload)) > _MAX_CALL_BYTES
        ):
            send_batch()
        batch.append(upload)
    if batch:
        send_batch()
    return [results[index] for index in range(len(rows))]
