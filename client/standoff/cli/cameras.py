"""Show the last state of each camera, or remove a camera that is no longer in use.

Example:
    standoff cameras
    standoff cameras --remove gate-2
"""

import argparse

from standoff.cli import common
from standoff.errors import NotFoundError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remove", metavar="CAMERA", help="remove it from each of its galleries")
    common.add_connection_flags(parser)


def run_command(args: argparse.Namespace) -> None:
    with common.create_client(args) as client:
        if args.remove is not None:
            cameras = [camera for camera in client.status().cameras if camera.camera == args.remove]
            if not cameras:
                raise NotFoundError(f"there is no camera {args.remove!r}", "CAMERA_NOT_FOUND")
            for gallery_name in {camera.gallery for camera in cameras}:
                client.remove_camera(gallery_name, args.remove)
        fields = ("gallery", "camera", "state", "last_frame_at", "state_detail")
        common.print_records(args, client.status().cameras, fields)
