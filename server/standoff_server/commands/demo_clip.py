"""The demo's video stage: subjects cross a simulated camera view, and `watch` identifies them."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from standoff import Client
from standoff.cameras.settings import DEFAULT_FRAME_RATE
from standoff.cli.common import print_table
from standoff_models.arrays import Pixels
from standoff_models.detection.people import LocatedPerson
from standoff_models.evaluation.conditions import FRAME_SIZE, center_face

_ENROLLED_COUNT, _NON_MATED_COUNT = 4, 2
_WIDTH, _HEIGHT, _BACKGROUND_LEVEL = 640, 240, 110
_FRAMES_PER_SUBJECT = 20


def render_walk_frames(photos: Sequence[Pixels]) -> Iterator[Pixels]:
    """Yield frames in which each `FRAME_SIZE` px photo in turn moves from left to right."""
    ellipse_mask = np.zeros((FRAME_SIZE, FRAME_SIZE), np.float32)
    cv2.ellipse(
        ellipse_mask,
        (FRAME_SIZE // 2, FRAME_SIZE // 2),
        (FRAME_SIZE * 2 // 5, FRAME_SIZE // 2 - 8),
        0,
        0,
        360,
        1,
        -1,
    )
    opacity = cv2.GaussianBlur(ellipse_mask, (0, 0), 3)[..., None]
    top = (_HEIGHT - FRAME_SIZE) // 2
    for photo in photos:
        head = opacity * photo + (1 - opacity) * _BACKGROUND_LEVEL
        for left in np.linspace(0, _WIDTH - FRAME_SIZE, _FRAMES_PER_SUBJECT).astype(int):
            scene = np.full((_HEIGHT, _WIDTH, 3), _BACKGROUND_LEVEL, np.uint8)
            scene[top : top + FRAME_SIZE, left : left + FRAME_SIZE] = head
            yield scene


def run_watch_demo(
    client: Client,
    gallery: str,
    named_faces: Sequence[tuple[str, LocatedPerson]],
    enrolled: Collection[str],
    output_path: Path,
) -> None:
    """Run `watch` on a simulated clip, print its sightings, and write the annotated video.

    `named_faces` holds (subject name, face) pairs from photos that were not enrolled.
    """
    faces = dict(named_faces)
    mated = [name for name in faces if name in enrolled][:_ENROLLED_COUNT]
    non_mated = [name for name in faces if name not in enrolled][:_NON_MATED_COUNT]
    order = [*mated[:2], *non_mated[:1], *mated[2:], *non_mated[1:]]
    frames = render_walk_frames([center_face(faces[name]) for name in order])
    rows = []
    output_path.unlink(missing_ok=True)  # `annotate` would keep the previous demo's clip.
    for sighting in client.watch(gallery, frames, camera="demo", annotate=output_path):
        if sighting.final:
            true_name = order[round(sighting.box_time * DEFAULT_FRAME_RATE) // _FRAMES_PER_SUBJECT]
            rows.append(
                (
                    f"{sighting.start:.1f} to {sighting.end:.1f} s",
                    true_name if true_name in enrolled else f"{true_name}, not enrolled",
                    f"match {sighting.match.subject_id}" if sighting.match else sighting.decision,
                )
            )
    print(f"A simulated clip of {len(order)} people who walk past a camera:")
    print_table(("sighting", "who it was", "what Standoff said"), rows)
    print(f"Wrote {output_path}")
