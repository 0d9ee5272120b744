"""CLI help: every command documents every flag, and its examples parse."""

import argparse
import importlib
import shlex
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from standoff.cli import main

COMMANDS = [*main._CLIENT_COMMANDS, *main._PLUGIN_COMMANDS]


def build_parser(name):
    return main.build_command_parser(name, importlib.import_module(main._find_command_module(name)))


def find_undocumented_arguments(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from find_undocumented_arguments(subparser)
        elif not action.help:
            yield action.dest


def test_overview_lists_every_command():
    assert set(main._PLUGIN_COMMANDS) == entry_points(group="standoff.commands").names


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help(name):
    parser = build_parser(name)
    assert list(find_undocumented_arguments(parser)) == []
    assert "Example:" in parser.format_help()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_example_parses(name):
    parser = build_parser(name)
    lines = parser.epilog.replace("\\\n", " ").splitlines()
    examples = [line.partition(f"standoff {name}") for line in lines]
    argument_lists = [
        shlex.split(remainder, comments=True) for _, separator, remainder in examples if separator
    ]
    assert argument_lists
    for arguments in argument_lists:
        parser.parse_args(arguments)


def test_identify_does_not_import_heavy_libraries():
    code = "import sys, standoff.cli.main, standoff.cli.identify; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"av", "cv2", "PIL", "openpyxl", "dateutil", "standoff_models"} & set(loaded_modules)
