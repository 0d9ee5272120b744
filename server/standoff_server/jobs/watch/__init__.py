"""The jobs of Watch. Each stage runs on a pinned worker, which keeps its state between frames."""

from standoff_server.jobs.watch.galleries import check_galleries
from standoff_server.jobs.watch.scanning import ScanOutput, scan_frame
from standoff_server.jobs.watch.tracking import TrackingOutput, build_span, track_people

__all__ = [
    "ScanOutput",
    "TrackingOutput",
    "build_span",
    "check_galleries",
    "scan_frame",
    "track_people",
]
