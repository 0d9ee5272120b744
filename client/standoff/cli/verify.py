"""Compare a probe with a visible reference photo, or with an enrolled subject.

Example:
    standoff verify gate.jpg badge.jpg --local
    standoff verify gate.jpg --gallery staff --subject s01
"""

import argparse

from standoff.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("probe", help="an image, or a video of one person")
    reference_group = parser.add_mutually_exclusive_group(required=True)
    reference_group.add_argument("reference", nargs="?", help="a visible photo")
    reference_group.add_argument("--subject", default="", help="an enrolled subject of --gallery")
    common.add_probe_flags(parser)
    parser.add_argument("--fmr", type=float, help="target false match rate")
    common.add_connection_flags(parser)


def run_command(args: argparse.Namespace) -> None:
    with common.create_client(args, is_stateless=True) as client:
        result = client.verify(
            args.probe,
            args.reference,
            gallery=args.gallery if args.subject else "",
            subject_id=args.subject,
            modality=args.modality,
            fmr=args.fmr,
            rerank=args.rerank,
            box=args.box,
            camera=args.camera,
        )
    if args.json:
        common.print_json(result)
    else:
        fields = (
            "decision",
            "score",
            "first_pass_score",
            "false_match_probability",
            "fmr",
            "reason",
        )
        common.print_records(args, [result], fields)
