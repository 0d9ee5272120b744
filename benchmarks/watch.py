"""Watch benchmarks: accuracy at a doorway and at long range, throughput, and memory.

python -m benchmarks.watch doorway speed --lfw LFW --frames DIR --labels FILE
"""

import argparse
import logging
import statistics
import time
from collections import defaultdict
from contextlib import suppress
from itertools import cycle, islice

import cv2

from benchmarks import videos
from benchmarks.baseline import OpenCvPipeline
from benchmarks.common import (
    describe_hardware,
    list_child_pids,
    print_header,
    print_row,
    read_cpu_seconds,
    read_resident_megabytes,
    start_server,
)
from benchmarks.datasets import split_lfw
from standoff import Frame, InvalidArgumentError, NoFaceError, read_video
from standoff_models.imaging.directories import list_photos_by_subject
from standoff_models.runtime.devices import get_core_count

_DISTRACTOR_COUNT = 200
_CROWD_SIZE, _OVERLOAD_SECONDS = 40, 20
_SPARSE_STRIDE, _SPARSE_INTERVAL_SECONDS = 8, 2.5


def _enroll_first_photos(client, gallery, people, count):
    """Enroll each subject's first photo until `count` are accepted, and return those subjects."""
    client.create_gallery(gallery)
    enrolled = {}
    for name, photos in people.items():
        if len(enrolled) < count:
            with suppress(InvalidArgumentError):
                client.enroll(gallery, name, photos[0])
                enrolled[name] = photos
    return enrolled


def _select_best_crop(client, doorway, person):
    scored = []
    for crop, box in doorway.iter_enrollment_crops(person):
        with suppress(InvalidArgumentError):
            (photo,) = client.enroll("any", person, Frame(crop, box), dry_run=True).photos
            scored.append((photo.quality.overall, Frame(crop, box)))
    return max(scored, key=lambda item: item[0])[1]


def _ensure_doorway_gallery(client, args, half=0):
    """Enroll every second doorway subject from one frame, among 200 LFW distractors."""
    gallery, enrolled = f"half-{half}", args.doorway.people[half::2]
    if gallery not in [item.name for item in client.list_galleries()]:
        _enroll_first_photos(
            client, gallery, list_photos_by_subject(args.lfw / "distractors"), _DISTRACTOR_COUNT
        )
        for person in enrolled:
            client.enroll(gallery, person, _select_best_crop(client, args.doorway, person))
    return gallery, enrolled


def _collect_final_sightings(watch):
    return [sighting for sighting in watch if sighting.final]


def report_doorway(server, client, args):
    print_header(
        "Enrolled", "Named", "In sightings", "Named wrongly", "Strangers seen", "Other sightings"
    )
    for half in (0, 1):
        gallery, enrolled = _ensure_doorway_gallery(client, args, half)
        sightings = _collect_final_sightings(client.watch(gallery, args.doorway.get_video_path()))
        pairs = [
            (args.doorway.find_person(sighting.box_time, sighting.box), sighting.match)
            for sighting in sightings
        ]
        correct = [person for person, match in pairs if match and match.subject_id == person]
        unnamed = [person for person, match in pairs if not match]
        print_row(
            f"half {half + 1}",
            f"{len(set(correct))} of {len(enrolled)}",
            len(correct),
            len(pairs) - len(correct) - len(unnamed),
            len(set(unnamed) - {*enrolled, None}),
            f"{len(unnamed)} ({sum(person in enrolled for person in unnamed)} of enrolled people, "
            f"{unnamed.count(None)} unlabelled)",
        )


def _run_opencv_baseline(pipeline, video):
    """Detect and encode every face of every third frame, with no tracking or search."""
    capture, index = cv2.VideoCapture(str(video)), 0
    while capture.grab():
        if index % 3 == 0:
            pipeline.encode_image(capture.retrieve()[1], all_faces=True)
        index += 1


def _read_server_cpu(server):
    return sum(map(read_cpu_seconds, [server.process.pid, *list_child_pids(server.process.pid)]))


def _measure_times(server, function):
    """Return the wall time, caller CPU time and server CPU time of `function`, in seconds."""

    def read_clocks():
        return time.perf_counter(), time.process_time(), _read_server_cpu(server)

    before = read_clocks()
    function()
    return [end - start for start, end in zip(before, read_clocks(), strict=True)]


def report_speed(server, client, args):
    gallery, video = _ensure_doorway_gallery(client, args)[0], args.doorway.get_video_path()
    cv2.setNumThreads(get_core_count())
    pipeline = OpenCvPipeline()
    systems = {
        "OpenCV": lambda: _run_opencv_baseline(pipeline, video),
        "Standoff": lambda: _collect_final_sightings(client.watch(gallery, video)),
    }
    systems["Standoff"]()  # Loads what the workers load on first use.
    rounds = [
        {name: _measure_times(server, function) for name, function in systems.items()}
        for _ in range(args.rounds)
    ]
    print_header("From file to result", "Seconds", "CPU seconds, caller", "CPU seconds, server")
    seconds = {}
    for name in systems:
        medians = list(map(statistics.median, zip(*(item[name] for item in rounds), strict=True)))
        seconds[name] = medians[0]
        print_row(name, *medians)
    print(f"\nStandoff is {seconds['OpenCV'] / seconds['Standoff']:.1f} times as fast.")


def report_cameras(server, client, args):
    """Report seconds of video processed per second, for four files with no frame dropped."""
    gallery, copies, length = _ensure_doorway_gallery(client, args)[0], 4, 10
    print_header(
        "1080p scene", "Cameras carried", "Cores a camera, watcher", "Cores a camera, server"
    )
    for scene in ("quiet", "busy"):
        files = [videos.write_full_hd_video(args.doorway, scene == "busy", length)] * copies
        _collect_final_sightings(client.watch(gallery, files[0]))
        clock, *cpu = _measure_times(
            server, lambda files=files: _collect_final_sightings(client.watch(gallery, files))
        )
        print_row(
            scene, copies * length / clock, *(f"{item / copies / length:.2f}" for item in cpu)
        )


def report_galleries(server, client, args):
    """Report the CPU time of the doorway against one gallery, and against three."""
    names, video = [_ensure_doorway_gallery(client, args)[0]], args.doorway.get_video_path()
    for name in ("test", "development"):
        _enroll_first_photos(client, name, list_photos_by_subject(args.lfw / name), 50)
        names.append(name)
    _collect_final_sightings(client.watch(names, video))

    def measure_cpu(galleries):
        return _measure_times(server, lambda: list(client.watch(galleries, video)))[2]

    rounds = [(measure_cpu(names[:1]), measure_cpu(names)) for _ in range(args.rounds)]
    one, three = map(statistics.median, zip(*rounds, strict=True))
    print_header("Server CPU seconds, one gallery", "Three galleries", "Ratio")
    print_row(one, three, f"{three / one:.2f}")


def report_overload(server, client, args):
    """Report how soon three crowded live cameras on one worker announce 40 enrolled people."""
    with start_server("--workers", "1") as (_, client):
        enrolled = _enroll_first_photos(
            client, "crowd", list_photos_by_subject(args.lfw / "test"), _CROWD_SIZE
        )
        jpegs = videos.render_crowd([photos[1] for photos in enrolled.values()])

        def iter_frames():
            for jpeg in islice(cycle(jpegs), 10 * _OVERLOAD_SECONDS):
                time.sleep(0.1)
                yield jpeg

        cameras, start_time, delays, final_count = ["a", "b", "c"], time.time(), {}, 0
        sources = [iter_frames() for _ in cameras]
        events = []
        watch = client.watch("crowd", sources, camera=cameras, live=True, on_health=events.append)
        for sighting in watch:
            final_count += sighting.final
            if sighting.match:
                key = sighting.camera, sighting.match.subject_id
                delays.setdefault(key, None if sighting.final else time.time() - start_time)
    early_delays = [delay for delay in delays.values() if delay is not None]
    counts = ("In view", "Sightings", "Matched", "Announced early")
    print_header(*counts, "Last, seconds", "Dropped", "Cameras reported overloaded")
    print_row(
        len(cameras) * len(enrolled),
        final_count,
        len(delays),
        len(early_delays),
        max(early_delays, default="none"),
        sum(camera.dropped for camera in watch.cameras),
        len({event.camera for event in events if event.state == "overloaded"}),
    )


def report_memory(server, client, args):
    """Report the server's memory while one stream loops the doorway video."""
    gallery, passes = _ensure_doorway_gallery(client, args)[0], 4 * args.rounds
    print_header("Passes of the doorway", "Server, MB")

    def iter_frames():
        for pass_count in range(1, passes + 1):
            yield from islice(read_video(args.doorway.get_video_path(), None), 0, None, 3)
            if pass_count % args.rounds == 0:
                print_row(pass_count, read_resident_megabytes(server.process))

    print(f"\n{len(_collect_final_sightings(client.watch(gallery, iter_frames())))} sightings")


def _identify_track(client, jpegs, fpir):
    with suppress(NoFaceError):
        return client.identify("far", jpegs[:8], fpir=fpir).match
    return None


def _watch_walk_by(client, frames, fpir):
    """Return the subject id of each sighting in `frames`, or None for one with no match."""
    sightings = _collect_final_sightings(client.watch("far", frames, fpir=fpir))
    return [item.match.subject_id if item.match else None for item in sightings]


def report_walk_bys(server, client, args):
    """Report matches of enrolled subjects at the default FPIR, and of non-mated subjects at 5%."""
    enrolled = _enroll_first_photos(client, "far", list_photos_by_subject(args.lfw / "test"), 200)
    development = list_photos_by_subject(args.lfw / "development")
    groups = (
        ("enrolled", islice(enrolled.items(), args.mated), 0.001),
        ("strangers", islice(development.items(), args.strangers), 0.05),
    )
    print_header("Simulated walk-bys", "Stated rate", "Input", "Sightings", "Named", "Wrong name")
    for label, people, fpir in groups:
        results = defaultdict(list)
        for name, photos in people:
            jpegs = videos.simulate_far_frames(photos[1])
            frames = list(videos.render_walk_by(jpegs))
            sparse_frames = [
                (index * _SPARSE_INTERVAL_SECONDS, frame)
                for index, frame in enumerate(frames[::_SPARSE_STRIDE])
            ]
            match = _identify_track(client, jpegs, fpir)
            results["watch"].append((name, _watch_walk_by(client, frames, fpir)))
            results["watch, sparse"].append((name, _watch_walk_by(client, sparse_frames, fpir)))
            results["identify"].append((name, [match.subject_id if match else None]))
        for method, passes in results.items():
            print_row(
                f"{len(passes)} {label}",
                str(fpir),
                method,
                sum(len(names) for _, names in passes),
                sum(name in names for name, names in passes),
                sum(other not in (name, None) for name, names in passes for other in names),
            )


_PARTS = {
    "doorway": report_doorway,
    "walk-bys": report_walk_bys,
    "speed": report_speed,
    "cameras": report_cameras,
    "galleries": report_galleries,
    "overload": report_overload,
    "memory": report_memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=_PARTS, help="what to measure")
    parser.add_argument("--lfw", type=split_lfw, required=True, help="the directory of LFW")
    parser.add_argument("--frames", help="the directory of ChokePoint's P2E_S5_C1.1")
    parser.add_argument("--labels", help="its face tracks, choke1.txt")
    parser.add_argument("--rounds", type=int, default=3, help="rounds per timing")
    parser.add_argument(
        "--strangers", type=int, default=400, help="non-mated subjects in the walk-bys"
    )
    parser.add_argument("--mated", type=int, default=200, help="mated subjects in the walk-bys")
    args = parser.parse_args()
    if set(args.parts) - {"walk-bys", "overload"}:
        if not (args.frames and args.labels):
            parser.error("the doorway needs --frames and --labels")
        args.doorway = videos.Doorway(args.frames, args.labels)
    logging.getLogger("standoff.cameras").setLevel(logging.ERROR)  # Sparse frames log gaps.
    print(describe_hardware())
    with start_server() as (server, client):
        for part in args.parts:
            _PARTS[part](server, client, args)


if __name__ == "__main__":
    main()
