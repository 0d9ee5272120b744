"""Accelerators for real inference processes, with faults that a test enables through files."""

import os
from pathlib import Path

from standoff_models.packs.roles import Role
from standoff_models.runtime import fixed_shapes
from standoff_models.runtime.bound_graphs import BoundSession
from standoff_server.inference.accelerators import Accelerator


def has_fault(name):
    return (Path(os.environ["FAULT_DIRECTORY"]) / name).exists()


class FaultySession(BoundSession):
    def run_inputs(self, inputs):
        if has_fault("cuda-error"):
            raise RuntimeError("CUDA failure 719: unspecified launch failure")
        outputs = super().run_inputs(inputs)
        if has_fault("wrong-output") and len(outputs[0]) == 4:
            outputs[0][3] += 0.5
        return outputs


class FaultyAccelerator(Accelerator):
    """The CPU provider. It preloads one small model, so that it starts quickly."""

    def __init__(self):
        if has_fault("abort"):
            os.kill(os.getpid(), 9)  # Like FAISS's abort(), but it leaves no core dump.

    def should_preload(self, role):
        return role is Role.FACE_QUALITY

    def create_session(self, graph, provider):
        return FaultySession(graph, provider)

    def allocate_matrix(self, shape):
        if has_fault("full"):
            raise RuntimeError("CUDA failure 2: out of memory")
        return super().allocate_matrix(shape)

    def search_matrix(self, matrix, queries, count):
        rows = super().search_matrix(matrix, queries, count)
        return rows[:, ::-1] if has_fault("wrong-search") else rows


def create_small_accelerator():
    """Reduce this process's shapes, each of which has a self-test, and return an accelerator."""
    fixed_shapes._CHIP_BATCH_SIZES = (1, 4)
    fixed_shapes._DETECTOR_BATCH_SIZES = {(128, 128): (1, 4), (384, 640): (1,)}
    return FaultyAccelerator()
