"""The table of RPCs: each one's name in the contract, its handler and its policy."""

from standoff_server.handlers.audit import AuditHandlers
from standoff_server.handlers.detection import handle_detect
from standoff_server.handlers.enrollment import EnrollmentHandlers
from standoff_server.handlers.galleries import GalleryHandlers
from standoff_server.handlers.identification import IdentificationHandlers
from standoff_server.handlers.info import InfoHandlers
from standoff_server.handlers.keys import KeyHandlers
from standoff_server.handlers.preview import handle_render_preview
from standoff_server.handlers.reviews import ReviewHandlers
from standoff_server.handlers.streams import StreamHandlers
from standoff_server.handlers.subjects import SubjectHandlers
from standoff_server.handlers.transfer import TransferHandlers
from standoff_server.handlers.verification import VerificationHandlers
from standoff_server.handlers.watch import WatchHandlers
from standoff_server.middleware.policy import RpcHandler, RpcPolicy
from standoff_server.workers.fair_queue import WorkloadClass

_ANY_KEY = RpcPolicy(None, audited=False)
_ADMIN = RpcPolicy("admin")
_GLOBAL_ADMIN = RpcPolicy("admin", requires_all_galleries=True)
_ENROLL = RpcPolicy("enroll")
_REVIEW = RpcPolicy("review")


def build_handler_table(
    *,
    audit: AuditHandlers,
    enrollment: EnrollmentHandlers,
    galleries: GalleryHandlers,
    identification: IdentificationHandlers,
    info: InfoHandlers,
    keys: KeyHandlers,
    reviews: ReviewHandlers,
    streams: StreamHandlers,
    subjects: SubjectHandlers,
    transfer: TransferHandlers,
    verification: VerificationHandlers,
    watch: WatchHandlers,
) -> dict[str, RpcHandler]:
    """Return the handler and policy of every RPC, by RPC name."""
    return {
        # Matching
        "Identify": RpcHandler(identification.identify, RpcPolicy("match", WorkloadClass.SINGLE)),
        "IdentifyMany": RpcHandler(
            identification.identify_many, RpcPolicy("match", WorkloadClass.BATCH)
        ),
        "IdentifyStream": RpcHandler(
            streams.identify_stream, RpcPolicy("match", WorkloadClass.STREAM)
        ),
        "Verify": RpcHandler(
            verification.verify, RpcPolicy("match", WorkloadClass.SINGLE, gallery_is_optional=True)
        ),
        "Detect": RpcHandler(handle_detect, RpcPolicy("match", WorkloadClass.SINGLE)),
        "RenderPreview": RpcHandler(
            handle_render_preview, RpcPolicy(None, WorkloadClass.SINGLE, audited=False)
        ),
        "Watch": RpcHandler(watch.watch, RpcPolicy("match", WorkloadClass.STREAM, throttled=True)),
        # Galleries
        "CreateGallery": RpcHandler(galleries.create_gallery, _ADMIN),
        "GetGallery": RpcHandler(galleries.get_gallery, _ANY_KEY),
        "ListGalleries": RpcHandler(galleries.list_galleries, _ANY_KEY),
        "UpdateGallery": RpcHandler(galleries.update_gallery, _ADMIN),
        "DeleteGallery": RpcHandler(galleries.delete_gallery, _ADMIN),
        "RemoveCamera": RpcHandler(galleries.remove_camera, _ADMIN),
        # Subjects and photos
        "Enroll": RpcHandler(enrollment.enroll, RpcPolicy("enroll", WorkloadClass.ENROLLMENT)),
        "GetSubject": RpcHandler(subjects.get_subject, _ENROLL),
        "ListSubjects": RpcHandler(subjects.list_subjects, _ENROLL),
        "FindSubjects": RpcHandler(subjects.find_subjects, _ENROLL),
        "UpdateSubject": RpcHandler(subjects.update_subject, _ENROLL),
        "RenameSubject": RpcHandler(subjects.rename_subject, _ENROLL),
        "MergeSubjects": RpcHandler(subjects.merge_subjects, _ENROLL),
        "DeleteSubject": RpcHandler(subjects.delete_subject, _ENROLL),
        "GetPhoto": RpcHandler(subjects.get_photo, _ENROLL),
        "ListFlaggedPhotos": RpcHandler(subjects.list_flagged_photos, _ENROLL),
        "DeletePhoto": RpcHandler(subjects.delete_photo, _ENROLL),
        # Templates
        "ImportTemplates": RpcHandler(transfer.import_templates, _ENROLL),
        "ExportTemplates": RpcHandler(transfer.export_templates, RpcPolicy("export")),
        # Reviews
        "ListReviews": RpcHandler(
            reviews.list_reviews, RpcPolicy("review", gallery_is_optional=True)
        ),
        "ListSightings": RpcHandler(reviews.list_sightings, _REVIEW),
        "GetReview": RpcHandler(reviews.get_review, _REVIEW),
        "DecideReview": RpcHandler(reviews.decide_review, _REVIEW),
        "SummarizeReviews": RpcHandler(
            reviews.summarize_reviews, RpcPolicy("review", gallery_is_optional=True, audited=False)
        ),
        # API keys
        "CreateKey": RpcHandler(keys.create_key, _GLOBAL_ADMIN),
        "ListKeys": RpcHandler(keys.list_keys, _GLOBAL_ADMIN),
        "RevokeKey": RpcHandler(keys.revoke_key, _GLOBAL_ADMIN),
        # Audit log
        "QueryAudit": RpcHandler(audit.query_audit, RpcPolicy("audit", gallery_is_optional=True)),
        "ListAuditGalleries": RpcHandler(
            audit.list_audit_galleries, RpcPolicy("audit", audited=False)
        ),
        "VerifyAudit": RpcHandler(
            audit.verify_audit, RpcPolicy("audit", requires_all_galleries=True)
        ),
        # Server information
        "GetInfo": RpcHandler(info.get_info, _ANY_KEY),
        "GetStatus": RpcHandler(info.get_status, _ANY_KEY),
    }
