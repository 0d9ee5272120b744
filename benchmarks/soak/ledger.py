"""Random enrollments and deletions, with a record of which the server acknowledged."""

import itertools
import random
import threading

from standoff import InvalidArgumentError, StandoffError


class ChangeLedger:
    """The expected gallery state. A person has one subject id at a time, so matches are unique."""

    def __init__(self, workload):
        self._workload, self._lock, self._numbers = workload, threading.Lock(), itertools.count()
        self._unenrolled = list(range(len(workload.names)))
        self._people = {}  # by subject id
        self._present, self.deleted, self._rejected = set(), set(), set()
        self._indeterminate = set()  # The call failed, so either outcome is valid.
        self.enrollments = 0

    def apply_random_change(self, client):
        with self._lock:
            if self._present and (not self._unenrolled or random.random() < 0.4):
                name, change = self._present.pop(), self._delete_subject
            elif self._unenrolled:
                name, change = str(next(self._numbers)), self._enroll_subject
                self._people[name] = self._unenrolled.pop(random.randrange(len(self._unenrolled)))
            else:
                return
            self._indeterminate.add(name)
        change(client, name)

    def _record_outcome(self, name, state_set):
        with self._lock:
            self._indeterminate.remove(name)
            state_set.add(name)
            if state_set is not self._present:
                self._unenrolled.append(self._people[name])

    def _enroll_subject(self, client, name):
        photo = self._workload.enrolled[self._people[name]]
        try:
            # Bytes after a JPEG's end change its digest but not its pixels.
            client.enroll("g", name, [photo, photo + b"0"], metadata={"name": name}, insist=True)
        except StandoffError as error:
            if not isinstance(error, InvalidArgumentError) and error.reason != "STORAGE_FULL":
                raise
            self._record_outcome(name, self._rejected)
            if error.reason == "STORAGE_FULL":
                raise
        else:
            self.enrollments += 1
            self._record_outcome(name, self._present)

    def _delete_subject(self, client, name):
        try:
            client.delete_subject("g", name)
        except StandoffError as error:
            assert error.reason != "SUBJECT_NOT_FOUND", "a subject was lost, or a retry misreported"
            if error.reason == "STORAGE_FULL":  # This reason guarantees that nothing changed.
                self._record_outcome(name, self._present)
            raise
        self._record_outcome(name, self.deleted)

    def verify_search(self, client):
        """Search with an enrolled photo, which scores about 1 against only its own template."""
        with self._lock:
            absent = self.deleted | self._rejected
            name = random.choice(list(self._present)) if self._present else None
        if name is None:
            return
        person = self._people[name]
        result = client.identify("g", self._workload.enrolled[person], top_k=100, rerank=False)
        scores = {entry.subject_id: entry.score for entry in result.candidates}
        assert not absent & scores.keys(), "a deleted subject was ranked"
        assert name in scores or name not in self._present, "an enrolled subject was not ranked"
        matched_people = {self._people[other] for other, score in scores.items() if score > 0.95}
        assert matched_people <= {person}, "a probe matched another person's subject id"

    def verify_state(self, client, erasure_logs):
        """Compare the server's state with the expected state. No change may be in flight."""
        stored = {subject.subject_id: subject for subject in client.list_subjects("g")}
        assert self._present <= stored.keys(), "an acknowledged enrollment was lost"
        assert not self.deleted & stored.keys(), "a deleted subject came back"
        assert not self._rejected & stored.keys(), "a refused enrollment was stored"
        for name, subject in stored.items():
            assert len(subject.photos) == 2 and subject.metadata == {"name": name}, (
                "a subject is stored partially"
            )
        assert len(client.export_templates("g").vectors) == 2 * len(stored), (
            "a subject is stored partially"
        )
        for name in list(self._indeterminate):
            self._record_outcome(name, self._present if name in stored else self._rejected)
        self._check_records(client, {entry.pseudonym for entry in stored.values()}, erasure_logs)
        self.verify_search(client)

    def _check_records(self, client, stored, erasure_logs):
        enrolled, erased = set(), set()
        for action in ("Enroll", "DeleteSubject"):
            for entry in client.query_audit(action=action):
                enrolled.update(entry.involved.get("enrolled", ()))
                erased.update(entry.involved.get("erased", ()))
        assert enrolled - erased == stored, "the audit log and the gallery disagree"
        logged = "".join(path.read_text() for path in erasure_logs)
        assert {entry for entry in enrolled if entry in logged} == erased, (
            "the erasure log is wrong"
        )
        assert client.verify_audit().intact

    def __str__(self):
        return f"{self.enrollments} enrollments and {len(self.deleted)} deletions"
