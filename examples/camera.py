"""Print each person who passes a camera, with their start and end times.

    python examples/camera.py SOURCE GALLERY [HOST:PORT]

SOURCE is a video file, or a URL such as rtsp://gate.example/stream.
"""

import sys

from standoff import Client, Gap


def report_gap(gap: Gap) -> None:
    print(f"{gap.camera} was not watched from {gap.start:.1f} to {gap.end:.1f}: {gap.cause}")


def main(source: str, gallery: str, server: str = "127.0.0.1:50051") -> None:
    with Client(server, purpose="gate watch") as client:
        for sighting in client.watch(gallery, source, camera="gate", fpir=0.001, on_gap=report_gap):
            label = (
                sighting.match.subject_id if sighting.match else f"someone ({sighting.decision})"
            )
            if sighting.final:
                print(
                    f"{label} passed {sighting.camera}: {sighting.start:.1f} to {sighting.end:.1f}"
                )
            else:
                print(f"For review: the person at {sighting.camera} may be {label}")


if __name__ == "__main__":
    main(*sys.argv[1:])
