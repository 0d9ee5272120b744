"""The SDK's public methods: their docstrings, and the generated asyncio variants."""

import inspect
import subprocess
import sys

import pytest

from standoff import AsyncClient, Client
from tests.support import REPOSITORY_ROOT

METHOD_NAMES = [name for name in dir(Client) if not name.startswith("_") and name != "close"]


def test_async_methods_are_up_to_date():
    script_path = REPOSITORY_ROOT / "scripts" / "generate_async_methods.py"
    subprocess.run([sys.executable, script_path, "--check"], check=True)


@pytest.mark.parametrize("client_type", [Client, AsyncClient])
def test_docstrings_cover_arguments_result_and_errors(client_type):
    for name in METHOD_NAMES:
        method = getattr(client_type, name)
        docstring, signature = inspect.getdoc(method), inspect.signature(method)
        arguments_section = docstring.partition("Args:")[2]
        for parameter in list(signature.parameters)[1:]:
            assert f"{parameter}: " in arguments_section, (name, parameter)
        assert ("Returns:" in docstring) == (signature.return_annotation is not None), name
        assert "Raises:" in docstring, name
