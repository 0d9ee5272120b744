"""A camera's state, on a simulated clock."""

import numpy as np
import pytest

from standoff.cameras.health import HealthMonitor, is_featureless
from standoff.cameras.sightings import CameraStatus

RNG = np.random.default_rng(0)
SCENE = np.kron(RNG.uniform(20, 220, (9, 16)), np.ones((15, 15))).astype(np.float32)


def add_noise(luma):
    return luma + RNG.normal(0, 1, luma.shape).astype(np.float32)


class SimulatedCamera:
    def __init__(self):
        self.now, self.events, self.status = 0.0, [], CameraStatus("gate", live=True)
        self.monitor = HealthMonitor(self.status, self.events.append, lambda: self.now)

    def run_frames(self, seconds, make_luma, dropped_per_frame=0, has_people=False):
        for _ in range(5 * seconds):
            self.now += 0.2
            self.status.frames += 1
            self.status.skipped["overload"] += dropped_per_frame
            self.monitor.record_frame(make_luma(), True, has_people)

    def get_states(self):
        return [event.state for event in self.events]


@pytest.mark.parametrize(
    ("state", "fault"),
    [
        ("frozen", {"make_luma": lambda: SCENE}),
        ("frozen", {"make_luma": lambda: SCENE + RNG.integers(3)}),
        ("dark", {"make_luma": lambda: add_noise(SCENE / 100)}),
        ("overloaded", {"make_luma": lambda: add_noise(SCENE), "dropped_per_frame": 1}),
    ],
)
def test_fault_and_recovery_are_one_event_each(state, fault):
    camera = SimulatedCamera()
    camera.run_frames(30, lambda: add_noise(SCENE))
    camera.run_frames(30, **fault)
    camera.run_frames(30, lambda: add_noise(SCENE))
    assert camera.get_states() == ["up", state, "up"]
    assert [event.previous_state for event in camera.events] == [None, "up", state]


def test_camera_without_frames_is_down():
    camera = SimulatedCamera()
    camera.run_frames(1, lambda: SCENE)
    camera.now += 11
    camera.monitor.update_state()
    assert camera.get_states() == ["up", "down"]


def test_dark_picture_in_which_faces_are_found_is_up():
    camera = SimulatedCamera()
    camera.run_frames(30, lambda: add_noise(SCENE / 100), has_people=True)
    assert camera.get_states() == ["up"]


def test_covered_lens_is_featureless_despite_gradient_and_time_overlay():
    covered = add_noise(np.linspace(40, 100, 240, dtype=np.float32) * np.ones((135, 1)))
    covered[4:9, 4:60] = 230
    assert is_featureless(covered)
    assert not is_featureless(SCENE / 8)
