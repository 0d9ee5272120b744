"""Video for the watch benchmark and the tests. Generated files are cached."""

from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

import av
import cv2
import numpy as np

from standoff_models.evaluation.conditions import JPEG_QUALITY, NOISE_SIGMA
from standoff_models.imaging.images import encode_jpeg
from standoff_models.simulation import turbulence

CACHE_DIRECTORY = Path(__file__).parent.parent / ".cache" / "footage"
_FIRST_LABELLED = 842  # The labels count frames from the start of a longer recording.


def write_video(
    path, frames, frame_rate=10, codec="h264", pixel_formats=("bgr24", "yuv420p"), **options
):
    """Encode `frames` to `path`. `pixel_formats` gives the arrays' format, then the file's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"incomplete-{path.name}")
    options = {"preset": "veryfast", "crf": "20", **options} if codec == "h264" else options
    with av.open(str(temporary_path), "w") as container:
        stream = container.add_stream(codec, frame_rate, options)
        for index, frame in enumerate(frames):
            if not index:
                context = stream.codec_context
                context.height, context.width, context.pix_fmt = *frame.shape[:2], pixel_formats[1]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, pixel_formats[0])))
        container.mux(stream.encode())
    return temporary_path.replace(path)


class Doorway:
    """ChokePoint's P2E_S5_C1.1, with the face tracks of LTFT."""

    RATE = 30

    def __init__(self, directory, labels):
        self.files = sorted(Path(directory).glob("*.jpg"))
        position = {
            int(file.stem) + _FIRST_LABELLED: index for index, file in enumerate(self.files)
        }
        self.boxes = defaultdict(dict)  # by person, then by frame
        for line in Path(labels).read_text().splitlines()[1:]:
            frame, _, *faces = line.split()
            for person, *box, is_face, _ in np.array(faces, float).reshape(-1, 7):
                if is_face and int(frame) in position:
                    self.boxes[f"person-{person:03.0f}"][position[int(frame)]] = np.array(box)
        self.people = sorted(self.boxes)

    def read_frames(self):
        return (cv2.imread(str(file)) for file in self.files)

    def get_video_path(self):
        path = CACHE_DIRECTORY / "doorway.mp4"
        return path if path.exists() else write_video(path, self.read_frames(), self.RATE)

    def iter_enrollment_crops(self, person):
        """Yield enrollment crops of `person`, each with the face's box.

        Watching examines every third frame, and these crops come from other frames.
        """
        for index, box in self.boxes[person].items():
            if index % 6 == 1:
                left, top = np.maximum(box[:2] - box[2:] / 2, 0).astype(int)
                right, bottom = (box[:2] + 1.5 * box[2:]).astype(int)
                crop = cv2.imread(str(self.files[index]))[top:bottom, left:right]
                yield crop, box - (left, top, 0, 0)

    def find_person(self, seconds, box):
        """Return the person whose labelled face contains the center of `box`, or None."""
        index, center = round(seconds * self.RATE), np.add(box[:2], np.divide(box[2:], 2))
        offsets = {
            person: np.abs((center - boxes[neighbor][:2]) / boxes[neighbor][2:] - 0.5).max()
            for person, boxes in self.boxes.items()
            for neighbor in (index - 2, index + 2, index - 1, index + 1, index)
            if neighbor in boxes
        }
        nearest = min(offsets, key=offsets.get, default=None)
        return nearest if nearest and offsets[nearest] < 0.5 else None


def write_full_hd_video(doorway, busy, seconds=10):
    """Return the doorway upscaled to 1080p: its most crowded part, or its empty start looped."""
    path = CACHE_DIRECTORY / f"{'busy' if busy else 'quiet'}-1080p.mp4"
    count, quiet = seconds * doorway.RATE, doorway.files[:90]
    files = doorway.files[350 : 350 + count] if busy else islice(cycle(quiet + quiet[::-1]), count)
    enlarged = (cv2.resize(cv2.imread(str(file)), (1440, 1080)) for file in files)
    frames = (cv2.copyMakeBorder(frame, 0, 0, 240, 240, cv2.BORDER_REPLICATE) for frame in enlarged)
    return path if path.exists() else write_video(path, frames, doorway.RATE, crf="23", bf="0")


def simulate_far_frames(photo, count=16):
    """Simulate `count` JPEG frames of `photo` in the `far` condition, at 10 frames a second.

    The wind moves a fifth of the aperture per frame, so consecutive frames are correlated.
    """
    path = CACHE_DIRECTORY / "far" / f"{photo.stem}.npz"
    if not path.exists():
        rng = np.random.default_rng(list(photo.stem.encode()))
        atmosphere = turbulence.Atmosphere(3, wind_m_per_s=0.1, frames_per_s=10)
        views = turbulence.simulate_frames(
            turbulence.rescale_image(cv2.imread(str(photo)), 96 / 180), atmosphere, rng
        )
        sensed = (
            turbulence.add_sensor_noise(light, NOISE_SIGMA, rng)
            for light, _ in islice(views, count)
        )
        jpegs = [np.frombuffer(encode_jpeg(frame, JPEG_QUALITY), np.uint8) for frame in sensed]
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(temporary_path := path.with_name(f"incomplete-{path.name}"), *jpegs)
        temporary_path.replace(path)
    with np.load(path) as saved:
        return [jpeg.tobytes() for jpeg in saved.values()]


def render_walk_by(jpegs):
    """Yield the frames moving across a plain scene, by a fifth of a face's width per frame."""
    for index, jpeg in enumerate(jpegs):
        scene = np.full((128, 288, 3), 110, np.uint8)
        scene[16:112, 16 + 10 * index : 112 + 10 * index] = cv2.imdecode(
            np.frombuffer(jpeg, np.uint8), 1
        )
        yield scene


def render_crowd(photos, frame_count=8):
    """Return JPEG frames of `photos` in rows of 8, each swaying by up to 2 pixels, with noise."""
    rng, size, margin = np.random.default_rng(0), 144, 2
    tiles = [cv2.resize(cv2.imread(str(photo)), (size + 2 * margin,) * 2) for photo in photos]
    jpegs = []
    for _ in range(frame_count):
        offsets = rng.integers(0, 2 * margin + 1, (len(tiles), 2))
        crops = [
            tile[y : y + size, x : x + size] for tile, (x, y) in zip(tiles, offsets, strict=True)
        ]
        frame = np.vstack(
            [np.hstack(crops[start : start + 8]) for start in range(0, len(crops), 8)]
        )
        noisy = frame + rng.normal(0, 3, (*frame.shape[:2], 1))
        jpegs.append(encode_jpeg(noisy.clip(0, 255).astype(np.uint8), 90))
    return jpegs
