"""Closed-loop load, and the photos that it sends."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from standoff import InvalidArgumentError
from standoff_models.arrays import l2_normalize
from standoff_models.detection.people import InputImage
from standoff_models.evaluation.conditions import center_face, simulate_probe
from standoff_models.evaluation.trials import map_parallel
from standoff_models.imaging.directories import list_photos_by_subject
from standoff_models.imaging.images import encode_jpeg
from standoff_models.modalities import Modality
from standoff_models.simulation import emission
from standoff_models.simulation.canvas import Portrait


@dataclass(frozen=True)
class LoadTiming:
    latencies: np.ndarray  # seconds per call
    seconds: float
    batch: int = 1  # probes in a call

    @classmethod
    def merge_rounds(cls, rounds):
        latencies = np.concatenate([timing.latencies for timing in rounds])
        return cls(latencies, sum(timing.seconds for timing in rounds), rounds[0].batch)

    @property
    def rate(self):
        return len(self.latencies) * self.batch / self.seconds

    def __str__(self):
        median, p99 = np.percentile(self.latencies, (50, 99)) * 1000
        return f"{self.rate:.1f}/s, {median:.1f} / {p99:.0f} ms"


def run_load(call, items, callers, seconds, first_index=0):
    """Run `callers` closed loops of `call` over `items` for `seconds`, after an untimed warm-up."""
    call_numbers = itertools.count(first_index)

    def run_caller(end):
        latencies = []
        while (started := time.perf_counter()) < end or not latencies:
            with suppress(InvalidArgumentError):  # A rejected photo counts as a response.
                call(items[next(call_numbers) % len(items)])
            latencies.append(time.perf_counter() - started)
        return latencies

    with ThreadPoolExecutor(callers) as pool:
        for duration in (seconds / 4, seconds):
            started = time.perf_counter()
            latencies = np.concatenate(list(pool.map(run_caller, [started + duration] * callers)))
        return LoadTiming(latencies, time.perf_counter() - started)


class Workload:
    """Enrollment photos and probes, as 180 px crops from DIRECTORY/<person>/<photos>."""

    def __init__(self, pipeline, directory, max_subjects=500):
        pairs = [
            photos[:2] for photos in list_photos_by_subject(Path(directory)).values() if photos[1:]
        ][:max_subjects]

        def locate_face(path):
            return pipeline.modalities[Modality.FACE].locator.locate_primary(
                InputImage(path.read_bytes())
            )

        enrolled, self.located_faces = (
            map_parallel(locate_face, column, "Reading") for column in zip(*pairs, strict=True)
        )
        self.names = [pair[0].parent.name for pair in pairs]
        self.enrolled = [encode_jpeg(center_face(person), 90) for person in enrolled]
        self.images = [center_face(person) for person in self.located_faces]
        self.clean = [encode_jpeg(image, 90) for image in self.images]
        self.templates = np.array(
            [
                pipeline.modalities[Modality.FACE].encode_gallery_template(person)
                for person in enrolled
            ]
        )

    def simulate_condition(self, condition, max_subjects=None):
        def simulate_frames(index):
            return simulate_probe(self.images[index], condition, np.random.default_rng(index))

        return map_parallel(simulate_frames, range(len(self.images))[:max_subjects], "Simulating")

    def render_scene(self, face_count, seed):
        """Return a 1080p JPEG of smooth clutter with `face_count` faces."""
        rng = np.random.default_rng(seed)
        frame = cv2.resize(rng.integers(40, 200, (27, 48, 3), np.uint8), (1920, 1080))
        for cell in rng.permutation(45)[:face_count]:
            top, left = 20 + cell // 9 * 210, 20 + cell % 9 * 210
            frame[top : top + 180, left : left + 180] = self.images[rng.integers(len(self.images))]
        return encode_jpeg(frame, 90)

    def simulate_distractors(self, count, seed):
        """Simulate `count` templates with the real ones' mean and shrunk covariance."""
        covariance = np.cov(self.templates.T)
        shrinkage = 30 / (30 + len(self.templates))
        covariance = (1 - shrinkage) * covariance + shrinkage * np.eye(
            len(covariance)
        ) * covariance.diagonal().mean()
        noise = np.random.default_rng(seed).standard_normal((count, len(covariance)), np.float32)
        samples = noise @ np.linalg.cholesky(covariance).T.astype(np.float32)
        return l2_normalize(samples + self.templates.mean(axis=0))

    def enroll_subjects(self, client, gallery):
        client.create_gallery(gallery)

        def enroll_subject(name, photo):
            with suppress(InvalidArgumentError):  # For example, a photo of two people.
                client.enroll(gallery, name, photo, insist=True)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(enroll_subject, self.names, self.enrolled))

    def simulate_thermal(self, max_subjects):
        def simulate_frame(index):
            portrait = Portrait.from_image(
                self.located_faces[index].image, self.located_faces[index].landmarks
            )
            degrees = emission.render_thermal_image(portrait, np.random.default_rng(index))
            return cv2.imencode(".png", (13_600 + 180 * degrees).astype(np.uint16))[1].tobytes()

        return [simulate_frame(index) for index in range(len(self.located_faces))[:max_subjects]]
