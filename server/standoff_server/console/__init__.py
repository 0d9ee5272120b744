"""The review console: plain HTML, CSS and ES modules, served by `http` with no build step."""

from pathlib import Path

STATIC_DIRECTORY = Path(__file__).parent / "static"
