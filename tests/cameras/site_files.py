"""Parsing of site files as `standoff watch --config` does it."""

from pathlib import Path

from standoff.cli import watch
from standoff.cli.main import build_command_parser
from standoff.sites.config import build_config, parse_site_file


def parse_config(contents, *flags):
    args = build_command_parser("watch", watch).parse_args(flags)
    data = contents.encode() if isinstance(contents, str) else contents
    return build_config(args, parse_site_file(data), Path("/site"))
