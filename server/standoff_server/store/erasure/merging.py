"""Merging two subjects, which moves everything that one has and erases its record."""

from sqlalchemy import Connection, delete, insert, update

from standoff_server.store.audit import Involvement, PendingAuditEntry
from standoff_server.store.db.schema import aliases, photos, reviews, subjects
from standoff_server.store.db.vault import Vault
from standoff_server.store.erasure import operations
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.store.repositories.quality_flags import MISFILED
from standoff_server.store.repositories.subjects import SubjectRecord
from standoff_server.store.repositories.templates import TemplateRepository


def merge_subject(
    connection: Connection,
    templates: TemplateRepository,
    gallery: GalleryRecord,
    source: SubjectRecord,
    target: SubjectRecord,
    entry: PendingAuditEntry,
) -> None:
    """Move the photos, matches and pseudonyms of `source` to `target`, and delete `source`.

    Read both subjects with their expired photos. A photo that both have is kept once.
    """
    target_digests = {(photo.kind, photo.digest) for photo in target.photos}
    photo_ids = []
    for photo in source.photos:
        if (photo.kind, photo.digest) in target_digests:
            operations.erase_photos(connection, gallery, photos.c.id == photo.id, entry)
        else:
            photo_ids.append(photo.id)
    # An index learns only of added and removed templates, so each template needs a new id.
    vectors_by_space = {
        space.id: templates.get_vectors_by_photo(connection, space, photo_ids)
        for space in gallery.spaces.values()
    }
    operations.delete_templates(connection, gallery, photo_ids)
    for space_id, (owned_photo_ids, vectors) in vectors_by_space.items():
        owners = [(target.id, photo_id) for photo_id in owned_photo_ids]
        templates.add_templates(connection, gallery, space_id, owners, vectors)
    for table in (photos, reviews, aliases):
        statement = update(table).where(table.c.subject_id == source.id)
        connection.execute(statement.values(subject_id=target.id))
    # These photos may have been flagged for matching each other, so they are checked again.
    is_misfiled = (photos.c.subject_id == target.id) & (photos.c.flaw == MISFILED)
    connection.execute(update(photos).where(is_misfiled).values(flaw=None, matched_photo_id=None))
    connection.execute(insert(aliases).values(pseudonym=source.pseudonym, subject_id=target.id))
    connection.execute(delete(subjects).where(subjects.c.id == source.id))
    Vault.erase_values(connection, [source.record_id])
    entry.add_subjects(Involvement.MERGED, [source.pseudonym, target.pseudonym])
    entry.detail = f"merged {source.pseudonym} into {target.pseudonym}"
