"""Show the models, devices and calibrations that a server has loaded.

Example:
    standoff info --server 127.0.0.1:50051
"""

import argparse

from standoff.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_connection_flags(parser)


def run_command(args: argparse.Namespace) -> None:
    with common.create_client(args, is_stateless=True) as client:
        info = client.info()
    if args.json:
        common.print_json(info)
        return
    print(f"Standoff {info.version}: models on {info.device}, index on {info.index_device}")
    if info.device_fallback:
        print(common.format_printable(f"No GPU is used: {info.device_fallback}"))
    common.print_records(args, info.models, ("role", "file", "provider", "precision"))
    if info.device == "cuda":
        common.print_table(("gallery", "scanned on"), info.gallery_devices.items())
    rows = ((name, space, info.rate_bases.get(name)) for name, space in info.spaces.items())
    common.print_table(("modality", "template space", "rate rests on"), rows)
    for modality, reason in info.stale_calibrations.items():
        print(common.format_printable(f"The {modality} calibration no longer fits: {reason}"))
    for role, loss in info.disabled_models.items():
        print(common.format_printable(f"The {role} does not fit this face encoder: {loss}"))
