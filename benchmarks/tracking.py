"""Runs the scanner and the tracker in this process, and scores tracks against labelled boxes."""

import pickle
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from scipy.optimize import linear_sum_assignment

from standoff_models.modalities import Modality
from standoff_models.tracking.body_features import compute_iou
from standoff_models.tracking.clock import FrameClock
from standoff_models.tracking.scanning import FrameScanner
from standoff_models.tracking.tracker import Tracker

_MIN_IOU = 0.5  # MOTChallenge's threshold


@dataclass
class NearestTemplateGalleries:
    """One gallery that matches a face to the first of `templates` above a cosine of 0.5."""

    templates: list = field(default_factory=list)
    revisions: tuple = (0,)
    keeps_crops: bool = False
    has_bodies: bool = False
    fpir_fractions: list = field(default_factory=list)  # one for each search

    def search_gallery(self, index, probes, fpir_divisor, *, is_first):
        self.fpir_fractions.append(1 / fpir_divisor)
        matches = (
            subject
            for probe in probes
            for subject, template in enumerate(self.templates)
            if template @ probe.template > 0.5
        )
        return SimpleNamespace(subject=next(matches, None))


@dataclass
class TrackingRun:
    """The final sightings of a video, and each frame's people by final sighting id."""

    sightings: list
    people_by_frame: list
    state_bytes: int = 0  # of the scanner and the tracker, after the last frame


def run_tracker(pipeline, frames, settings, galleries=None, interval=0.1, is_overloaded=False):
    """Track `frames`, which are `interval` seconds apart, and return a `TrackingRun`."""
    galleries = galleries or NearestTemplateGalleries()
    clock, scanner, tracker = FrameClock(), FrameScanner(settings), Tracker(Modality.FACE)
    updates = []
    for index, frame in enumerate(frames):
        timing = clock.time_frame(index * interval, follows_drop=is_overloaded)
        scan = scanner.scan_frame(pipeline.modalities[Modality.FACE], frame, timing)
        updates.append(tracker.process_frame(pipeline.modalities, galleries, scan, timing))
    people_by_frame = [update.people for update in updates]
    state_bytes = len(pickle.dumps((scanner, tracker)))
    updates.append(tracker.end_all_tracks(galleries))
    sightings = [item for update in updates for item in update.sightings if item.final]
    return TrackingRun(sorted(sightings, key=lambda item: item.start), people_by_frame, state_bytes)


@dataclass
class TrackingScores:
    idf1: float
    switch_count: int
    covered_count: int  # the labelled people who are the majority of some sighting


def score_body_tracks(run, labels_by_frame):
    """Score the body boxes of `run` against each frame's labelled boxes, keyed by person."""
    overlap_counts, assigned_counts = Counter(), defaultdict(Counter)
    last_ids, switch_count, box_count = {}, 0, 0
    for people, labels in zip(run.people_by_frame, labels_by_frame, strict=True):
        bodies = [person for person in people if person.body_box is not None]
        box_count += len(bodies) + len(labels)
        names = list(labels)
        ious = np.array(
            [compute_iou(labels[name], body.body_box) for name in names for body in bodies]
        ).reshape(len(names), len(bodies))
        is_match = ious >= _MIN_IOU
        overlap_counts.update(
            (names[row], bodies[column].sighting_id) for row, column in np.argwhere(is_match)
        )
        # As in CLEAR MOT, a correspondence from the previous frame is kept while it is valid.
        is_kept = np.array(
            [last_ids.get(name) == body.sighting_id for name in names for body in bodies]
        ).reshape(ious.shape)
        pairs = linear_sum_assignment(is_match * (ious + 10 * is_kept), maximize=True)
        for row, column in zip(*pairs, strict=True):
            if is_match[row, column]:
                name, sighting_id = names[row], bodies[column].sighting_id
                switch_count += last_ids.get(name, sighting_id) != sighting_id
                last_ids[name] = sighting_id
                assigned_counts[sighting_id][name] += 1
    counts = np.array(
        [[overlap_counts[name, key] for key in assigned_counts] for name in last_ids], float
    )
    true_positive_count = counts[linear_sum_assignment(counts, maximize=True)].sum()
    covered = {
        assigned_counts[sighting.id].most_common(1)[0][0]
        for sighting in run.sightings
        if sighting.id in assigned_counts
    }
    return TrackingScores(2 * true_positive_count / box_count, switch_count, len(covered))
