"""Generate `client/standoff/async_methods.py` from `client/standoff/methods.py`.

Usage: python scripts/generate_async_methods.py [--check]
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

SOURCE_PATH = Path(__file__).resolve().parents[1] / "client" / "standoff" / "methods.py"
OUTPUT_PATH = SOURCE_PATH.with_name("async_methods.py")
HEADER = "# Generated from methods.py by scripts/generate_async_methods.py. Do not edit.\n"
SUBSTITUTIONS = {
    # `watch` does no I/O itself: it returns an asynchronous iterator.
    r"(?m)^    def (?!watch\()": "    async def ",
    r"\b(self\.\w+|stream\.exchange)\(": r"await \1(",
    r"\bfor frame in frames\b": "async for frame in frames",
    r"\bIterable\[TrackFrame\]": "AsyncIterable[TrackFrame]",
    r"\b(ClientMethods|Iterator|Watch)\b": r"Async\1",
    r"\bBlockingStream\b": "AsyncStream",
}


def run_ruff(source: str, *arguments: str) -> str:
    """Pipe `source` through a ruff command, with the configuration for `OUTPUT_PATH`."""
    command = [sys.executable, "-m", "ruff", *arguments, "-q", f"--stdin-filename={OUTPUT_PATH}"]
    return subprocess.check_output(command, input=source, encoding="utf-8")


def convert_to_async(source: str) -> str:
    """Apply `SUBSTITUTIONS` to `source`, then sort its imports and format it."""
    for pattern, replacement in SUBSTITUTIONS.items():
        source = re.sub(pattern, replacement, source)
    return run_ruff(run_ruff(HEADER + source, "check", "--select=I", "--fix"), "format")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the output is out of date")
    check_only = parser.parse_args().check
    generated_source = convert_to_async(SOURCE_PATH.read_text(encoding="utf-8"))
    if not check_only:
        OUTPUT_PATH.write_text(generated_source, encoding="utf-8")
    elif OUTPUT_PATH.read_text(encoding="utf-8") != generated_source:
        sys.exit(f"{OUTPUT_PATH} is out of date; run `python scripts/generate_async_methods.py`")


if __name__ == "__main__":
    main()
