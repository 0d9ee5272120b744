"""Applying the `AuditEvents` that search jobs return."""

from collections.abc import Sequence
from itertools import groupby

from standoff_server.jobs.audit_events import AuditEvents, ReviewableMatch
from standoff_server.store.audit import PendingAuditEntry
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.matches import SightingSpan
from standoff_server.store.store import Store


def fill_audit_entry(audit_entry: PendingAuditEntry, events: AuditEvents) -> None:
    """Set the outcome and the involved subjects of `audit_entry` from `events`."""
    audit_entry.outcome = " ".join(sorted(events.decisions)) or "no face"
    for involvement, pseudonyms in events.involvements.items():
        audit_entry.add_subjects(involvement, pseudonyms)


def store_matches(store: Store, matches: Sequence[ReviewableMatch]) -> list[int]:
    """Store `matches` as reviews, sightings or both, and return their ids.

    The id is 0 if the gallery was replaced, its retention disabled or the subject erased after
    the search.
    """
    match_ids = []
    with store.database.begin_write() as connection:
        for gallery_id, group in groupby(matches, lambda match: match.gallery.id):
            batch = list(group)
            gallery = galleries.find_gallery(connection, batch[0].gallery.name)
            if gallery and gallery.id == gallery_id:
                new_matches = [match.new_match for match in batch]
                match_ids += store.matches.add_matches(connection, gallery, new_matches)
            else:
                match_ids += [0] * len(batch)
    return match_ids


def finish_sighting(store: Store, match_id: int, span: SightingSpan) -> None:
    """Store the final span of a match from `store_matches`, unless it has been erased."""
    with store.database.begin_write() as connection:
        store.matches.set_span(connection, match_id, span)
