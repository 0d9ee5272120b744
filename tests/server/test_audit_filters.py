"""What audit entries say about keys, galleries and people, and how they can be found."""

import pytest

from standoff import InvalidArgumentError, NotFoundError, PermissionDeniedError
from standoff_server.store.audit import Involvement, PendingAuditEntry, index
from tests.support import assert_raises_reason, make_unit_vectors


def test_key_access_ends_with_its_gallery(empty_server):
    client = empty_server.client
    client.create_gallery("kept")
    secret = client.create_key("site", ["admin"], galleries=["g", "kept"])
    client.delete_gallery("g")
    client.create_gallery("g")
    with empty_server.connect(secret) as limited:
        assert [gallery.name for gallery in limited.list_galleries()] == ["kept"]
        with assert_raises_reason(PermissionDeniedError, match="ended when that gallery"):
            limited.list_subjects("g")
        limited.delete_gallery("kept")
        assert limited.list_galleries() == []
        with assert_raises_reason(PermissionDeniedError):
            limited.create_gallery("kept")
    assert client.list_keys()[0].deleted_galleries == ["g", "kept"]
    assert client.query_audit(action="DeleteGallery")[0].detail == "ended the access of key 'site'"


def test_entries_say_which_key_and_what_changed(client, gallery):
    client.create_key("described", ["match", "audit"], galleries=["staff"], rate_limit=5)
    client.revoke_key("described")
    revocation, creation = (
        client.query_audit_page(action=action, newest_first=True, page_size=1)[0][0].detail
        for action in ("RevokeKey", "CreateKey")
    )
    assert creation == "key 'described': roles match, audit; rate limit 5; galleries 'staff'"
    assert revocation == "key 'described'"
    client.update_gallery(gallery, default_fpir=0.001, review_seconds=86_400)
    client.import_templates(gallery, ["a"], make_unit_vectors(1))
    client.update_subject(gallery, "a", metadata={"secret": "text"})
    details = [entry.detail for entry in client.query_audit(gallery=gallery) if entry.detail]
    assert details == ["review_seconds from 0 to 86400", "metadata"]
    assert client.verify_audit().intact


def test_deleted_gallery_is_separate_from_its_successor(empty_server, run_cli):
    client = empty_server.client
    client.import_templates("g", ["a"], make_unit_vectors(1))
    client.delete_gallery("g")
    client.create_gallery("g")
    client.list_subjects("g")
    old, new = client.list_audit_galleries()
    assert (old.name, old.deleted, new.deleted, new.deleted_at) == ("g", True, False, None)
    assert old.created_at < old.deleted_at < new.created_at

    def list_actions(reader, **filters):
        entries = reader.query_audit(gallery="g", page_size=2, **filters)
        return [entry.action for entry in entries if entry.action != "QueryAudit"]

    old_actions = ["DeleteGallery", "ImportTemplates", "CreateGallery"]
    assert list_actions(client, gallery_generation=old.generation, newest_first=True) == old_actions
    new_actions = ["CreateGallery", "ListSubjects"]
    assert list_actions(client, gallery_generation=new.generation) == new_actions
    with empty_server.connect(client.create_key("new", ["audit"], galleries=["g"])) as limited:
        assert list_actions(limited) == new_actions and limited.list_audit_galleries() == [new]
        with assert_raises_reason(PermissionDeniedError):
            list_actions(limited, gallery_generation=old.generation)
    assert (
        run_cli("audit", "--list-galleries", "--server", empty_server.address)[1].count("\n") == 3
    )


@pytest.mark.parametrize("indexed", [False, True])
def test_partial_filters_and_traces(empty_server, monkeypatch, indexed):
    client, audit_log = empty_server.client, empty_server.service.store.audit
    client.import_templates("g", ["Søren", "Sorensen", "Ann"], make_unit_vectors(3))
    soren, sorensen, ann = (subject.pseudonym for subject in client.list_subjects("g"))
    for camera, matched, candidate in (
        ("North Gate", soren, ann),
        ("south gate", ann, soren),
        ("100% door", sorensen, ann),
    ):
        entry = PendingAuditEntry("Identify", key="Guard-Ü", gallery="g", camera=camera)
        entry.add_subjects(Involvement.MATCHED, [matched])
        entry.add_subjects(Involvement.CANDIDATE, [candidate])
        audit_log.append_entry(entry).result()
    if indexed:
        monkeypatch.setattr(index, "MAX_RUN_ENTRIES", 1)
        while index.index_next_run(audit_log.database):
            pass

    def find_entries(**filters):
        return client.query_audit(gallery="g", action="IDENT", partial_match=True, **filters)

    assert [entry.camera for entry in find_entries(camera="GATE")] == ["North Gate", "south gate"]
    assert len(find_entries(camera="%")) == 1 and len(find_entries(key="d-u")) == 3
    assert find_entries(camera="absent") == client.query_audit(camera="gate") == []
    traces = [{"matched": [soren]}, {"candidate": [soren]}]
    assert [entry.traced for entry in find_entries(subject_id="Søren")] == traces
    assert len(find_entries(subject_id="soren")) == 3
    with assert_raises_reason(NotFoundError, "SUBJECT_NOT_FOUND"):
        find_entries(subject_id="absent")
    client.delete_subject("g", "Søren")
    trail = client.query_audit(pseudonym=soren.upper())
    assert [entry.traced for entry in trail[-3:]] == [*traces, {"erased": [soren]}]
    with assert_raises_reason(InvalidArgumentError, match="16 hexadecimal"):
        client.query_audit(pseudonym="%")
