"""The precondition of conditional updates and deletions."""

from standoff_server.errors import RevisionMismatchError


def require_revision(description: str, revision: int, expected_revision: int) -> None:
    """Raise `RevisionMismatchError` unless `expected_revision` is `revision`, or 0 for any."""
    if expected_revision not in (0, revision):
        raise RevisionMismatchError(
            f"{description} has changed since it was read, so nothing was done: "
            f"its revision is {revision}, expected {expected_revision}"
        )
