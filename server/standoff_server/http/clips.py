"""Sampling the frames of uploaded clips, within the server's byte budget."""

import asyncio

import numpy as np
from fastapi import Request

from standoff import inputs
from standoff.arrays import MAX_MESSAGE_BYTES
from standoff.errors import InvalidArgumentError
from standoff_server.middleware.context import CallerInfo

type ResolvedFile = inputs.ImageLike | inputs.Clip


def _resolve_files(files: list[bytes]) -> tuple[list[ResolvedFile], int]:
    """Return `files` with each clip decoded, and the total size of the clips' frames."""
    resolved_files, frame_bytes = [], 0
    for resolved_file in map(inputs.resolve_input, files):
        if isinstance(resolved_file, inputs.Clip):
            frame_bytes += sum(np.asarray(frame).nbytes for frame in resolved_file.frames)
        if frame_bytes > MAX_MESSAGE_BYTES:
            raise InvalidArgumentError(
                f"the clips' sampled frames must total <= {MAX_MESSAGE_BYTES:,} bytes, "
                f"got at least {frame_bytes:,}; send fewer clips at once",
                "TOO_LARGE",
            )
        resolved_files.append(resolved_file)
    return resolved_files, frame_bytes


async def decode_clips(request: Request, files: list[bytes]) -> list[ResolvedFile]:
    """Replace each video in `files` with its sampled frames, and add those to the reservation.

    Raises:
        InvalidArgumentError: A video cannot be decoded, or the frames are too large.
        CapacityExceededError: The frames do not fit in the byte budget.
    """
    if inputs.is_encoded(files):
        return list(files)
    caller: CallerInfo = request.state.caller
    assert caller.reservation is not None
    # The frames' size is unknown until they are decoded, so one request decodes at a time.
    async with request.app.state.clip_lock:
        resolved_files, frame_bytes = await asyncio.to_thread(_resolve_files, files)
    caller.reservation.grow_to(caller.request_bytes + frame_bytes)
    caller.set_request_size(caller.request_bytes + frame_bytes)
    return resolved_files
