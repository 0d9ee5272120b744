"""The CLI entry point. Imports only the requested subcommand, to minimize startup time."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from standoff.cli.parsing import CommandParser
from standoff.errors import StandoffError

_CLIENT_COMMANDS = {
    "enroll": "load a directory, zip, CSV or workbook of photos into a gallery",
    "identify": "rank a gallery for images or a video",
    "watch": "report who passes a camera, or appears in a video",
    "verify": "compare a probe with a reference",
    "galleries": "list, create or erase galleries",
    "subjects": "list, show, edit or erase subjects",
    "sightings": "list or export the record of who was matched",
    "cameras": "show each camera's state, or remove one",
    "keys": "list, create or revoke API keys",
    "audit": "read the audit log or verify its chain",
    "info": "show what a server runs",
}
_PLUGIN_COMMANDS = {
    "serve": "run the server",
    "demo": "run a demonstration on a directory of face photos",
    "evaluate": "measure accuracy on labelled photos",
    "calibrate": "fit error rates to a site",
    "train": "train a pack",
    "simulate": "degrade a photo with simulated turbulence",
    "reindex": "encode stored crops with a new model",
    "models": "fetch the model files for a machine that will be offline",
    "archive": "move old audit entries to a file",
    "backup": "copy the database while it serves",
    "restore": "load a backup and replay erasures",
}
_EXTRA_BY_COMMAND = {"train": "train", "watch": "video"}
_EXTRA_BY_MODULE = {"torch": "train", "onnxscript": "train", "psycopg": "postgres"}


def _find_command_module(command: str) -> str | None:
    """Return the name of the module that implements `command`, or None if it is unknown."""
    if command in _CLIENT_COMMANDS:
        return f"standoff.cli.{command}"
    from importlib.metadata import entry_points

    return next(
        (
            entry_point.value
            for entry_point in entry_points(group="standoff.commands", name=command)
        ),
        None,
    )


def _build_root_parser() -> argparse.ArgumentParser:
    from importlib.metadata import version

    parser = argparse.ArgumentParser(
        prog="standoff", description="Long-range and thermal matching."
    )
    parser.add_argument("--version", action="version", version=f"standoff {version('standoff')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in (_CLIENT_COMMANDS | _PLUGIN_COMMANDS).items():
        commands.add_parser(name, help=summary)
    return parser


def build_command_parser(name: str, command: ModuleType) -> argparse.ArgumentParser:
    """Build the parser of `command`, taking the description and examples from its docstring."""
    description, heading, examples = (command.__doc__ or "").partition("Example:")
    parser = CommandParser(
        prog=f"standoff {name}",
        description=description,
        epilog=heading + examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    return parser


def _report_error(message: object) -> int:
    """Print `message` to stderr and return exit status 1."""
    print(f"standoff: {message}", file=sys.stderr)
    return 1


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand named by `arguments` (default: `sys.argv[1:]`); return the exit status."""
    argv = list(sys.argv[1:] if arguments is None else arguments)
    module_name = _find_command_module(argv[0]) if argv else None
    if module_name is None:
        _build_root_parser().parse_args(argv)
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's encoding may not cover every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    expected_errors: tuple[type[Exception], ...] = (StandoffError, OSError)
    try:
        command = importlib.import_module(module_name)
        expected_errors += getattr(command, "EXPECTED_ERRORS", ())
        return command.run_command(build_command_parser(argv[0], command).parse_args(argv[1:])) or 0
    except ModuleNotFoundError as error:
        extra = _EXTRA_BY_COMMAND.get(argv[0]) or _EXTRA_BY_MODULE.get(str(error.name), "cpu")
        return _report_error(
            f"`standoff {argv[0]}` requires the `{extra}` extra ({error.name} is missing): "
            f"run pip install '.[{extra}]' in the Standoff checkout"
        )
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The consumer, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except expected_errors as error:
        return _report_error(error)
