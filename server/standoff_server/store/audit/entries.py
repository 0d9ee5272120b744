"""Audit entry types: pending (populated by a request), hashed fields, and stored record."""

import hashlib
import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

_MAX_TEXT_LENGTH = 512


class Involvement(StrEnum):
    """How a request involved a subject."""

    MATCHED = "matched"
    CANDIDATE = "candidate"  # The response listed the subject's id without a match.
    CROP = "crop"  # The response included the subject's crop.
    COMPARED = "compared"  # Verify did not match the subject.
    RESEMBLED = "resembled"  # An enrollment reported a conflict with the subject.
    ENROLLED = "enrolled"
    CHANGED = "changed"
    READ = "read"
    LISTED = "listed"
    IMPORTED = "imported"
    EXPORTED = "exported"
    ERASED = "erased"
    REVIEWED = "reviewed"
    MERGED = "merged"


_INCIDENTAL_INVOLVEMENTS = (Involvement.CANDIDATE, Involvement.CROP, Involvement.RESEMBLED)


class AuditFields(NamedTuple):
    """The hashed content of an entry. The field names are the JSON keys of archive files."""

    time: float
    key: str
    action: str
    gallery: str
    purpose: str
    outcome: str
    people: str  # space-separated "INVOLVEMENT:PSEUDONYM" tokens; bare pseudonyms in format 1
    request_id: str
    camera: str | None  # `camera` and `calls` are None in format 1, whose hash omits them.
    calls: int | None
    detail: str | None = None  # The hash omits None, so entries of older formats stay valid.

    @property
    def is_failure(self) -> bool:
        return self.outcome.isupper()  # Only reason codes are uppercase.

    def compute_hash(self, previous_hash: str, sequence: int) -> str:
        """Return the SHA-256 of `previous_hash`, `sequence` and the fields, in hexadecimal."""
        hashed_fields: tuple[object, ...] = self
        if self.detail is None:
            hashed_fields = self[:-3] if self.camera is None and self.calls is None else self[:-1]
        message = previous_hash + json.dumps([sequence, *hashed_fields])
        return hashlib.sha256(message.encode()).hexdigest()


def sanitize_text(text: str) -> str:
    """Truncate `text` and replace NULs and surrogates.

    A value that the database rejected would block all subsequent entries.
    """
    return text[:_MAX_TEXT_LENGTH].encode(errors="replace").decode().replace("\0", "\ufffd")


@dataclass
class PendingAuditEntry:
    """The audit entry of a request in progress."""

    action: str
    request_id: str = ""
    key: str = ""
    gallery: str = ""
    purpose: str = ""
    outcome: str = "ok"
    camera: str = ""
    detail: str = ""  # The log cannot be erased, so this must hold no personal data.
    involvements: list[str] = field(default_factory=list)  # uncommitted `people` tokens
    erasures: list[str] = field(default_factory=list)  # uncommitted erasure log lines
    committed: bool = False  # whether a change has committed this entry
    idempotency_key: bytes = field(default=b"", repr=False)  # constant across retries

    def add_subjects(self, involvement: Involvement, pseudonyms: Iterable[str]) -> None:
        self.involvements += [f"{involvement}:{pseudonym}" for pseudonym in pseudonyms]

    def build_fields(self) -> AuditFields:
        """Return the entry's sanitized content, with the current time."""
        return AuditFields(
            time.time(),
            sanitize_text(self.key),
            sanitize_text(self.action),
            sanitize_text(self.gallery),
            sanitize_text(self.purpose),
            sanitize_text(self.outcome),
            " ".join(dict.fromkeys(self.involvements)),
            self.request_id,
            sanitize_text(self.camera),
            1,
            sanitize_text(self.detail) or None,
        )


@dataclass(frozen=True)
class AuditRecord:
    """A stored entry of the hash chain."""

    sequence: int
    fields: AuditFields
    hash: str

    @cached_property
    def involved(self) -> dict[str, list[str]]:
        """Pseudonyms by `Involvement`. Format 1 recorded none, so its key is the empty string."""
        pseudonyms_by_involvement: dict[str, list[str]] = {}
        for token in self.fields.people.split():
            involvement, _, pseudonym = token.rpartition(":")
            pseudonyms_by_involvement.setdefault(involvement, []).append(pseudonym)
        return pseudonyms_by_involvement

    @property
    def pseudonyms(self) -> list[str]:
        """The pseudonyms of the subjects that the request changed, read or matched."""
        return list(
            dict.fromkeys(
                pseudonym
                for involvement, pseudonyms in self.involved.items()
                if involvement not in _INCIDENTAL_INVOLVEMENTS
                for pseudonym in pseudonyms
            )
        )
