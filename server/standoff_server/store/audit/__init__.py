"""The append-only, hash-chained audit log. It contains no image, template or subject name."""

from standoff_server.store.audit.entries import AuditRecord, Involvement, PendingAuditEntry
from standoff_server.store.audit.log import AuditLog
from standoff_server.store.audit.search import AuditQuery

__all__ = ["AuditLog", "AuditQuery", "AuditRecord", "Involvement", "PendingAuditEntry"]
