"""Camera states, which outlive their streams and the server."""

import time
from collections.abc import Collection
from dataclasses import replace

from standoff_server.store.audit.entries import sanitize_text
from standoff_server.store.repositories import cameras
from standoff_server.store.repositories.cameras import CameraReport
from standoff_server.store.store import Store

REPORT_TIMEOUT_SECONDS = 30.0


def record_camera_state(
    store: Store,
    gallery_names: Collection[str],
    camera: str,
    state: str,
    detail: str,
    last_frame_at: float | None,
) -> None:
    """Store a camera's state for each of its galleries. A `last_frame_at` of None keeps it."""
    report = CameraReport(camera, state, sanitize_text(detail), time.time(), last_frame_at)
    with store.database.begin_write() as connection:
        cameras.save_report(connection, gallery_names, report)


def get_camera_states(store: Store) -> dict[tuple[str, str], CameraReport]:
    """Return the reports by gallery and camera name. A camera with a stale report is down."""
    now = time.time()
    with store.database.begin_read() as connection:
        reports = cameras.list_reports(connection, now)
    return {
        (gallery_name, report.name): (
            replace(report, state="down", detail="its watcher has stopped reporting")
            if report.state != "down" and abs(now - report.reported_at) > REPORT_TIMEOUT_SECONDS
            else report
        )
        for gallery_name, report in reports
    }
