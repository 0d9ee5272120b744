"""ImportTemplates and ExportTemplates."""

from standoff import arrays
from standoff.v1 import standoff_pb2 as pb
from standoff_server.converters import requests
from standoff_server.middleware.context import RequestContext
from standoff_server.services.transfer import TransferService
from standoff_server.store.audit import Involvement


class TransferHandlers:
    def __init__(self, transfer_service: TransferService) -> None:
        self._transfer_service = transfer_service

    def import_templates(
        self, request: pb.ImportTemplatesRequest, context: RequestContext
    ) -> pb.ImportTemplatesResponse:
        imported_count = self._transfer_service.import_templates(
            request.gallery,
            requests.parse_modality(request.modality),
            request.space,
            list(request.subject_ids),
            arrays.decode_array(request.vectors),
            context.audit_entry,
        )
        return pb.ImportTemplatesResponse(imported=imported_count)

    def export_templates(
        self, request: pb.ExportTemplatesRequest, context: RequestContext
    ) -> pb.ExportTemplatesResponse:
        page = self._transfer_service.export_templates(
            request.gallery,
            requests.parse_modality(request.modality),
            requests.parse_page_token(request.page_token),
        )
        pseudonyms = [subject.pseudonym for subject in page.subjects]
        context.audit_entry.add_subjects(Involvement.EXPORTED, pseudonyms)
        return pb.ExportTemplatesResponse(
            subject_ids=[subject.name for subject in page.subjects],
            vectors=arrays.encode_array(page.vectors),
            space=page.space_name,
            next_page_token=page.next_page_token,
        )
