"""Load a backup into a new database, and replay the erasures made since it was written.

Example:
    standoff restore monday.db --data /srv/new --erasures /srv/standoff/erasures.log
"""

import argparse
from pathlib import Path

from standoff_server import settings as configuration
from standoff_server.errors import ServiceError, SetupError
from standoff_server.store.backup.restore import restore_backup

EXPECTED_ERRORS = (ServiceError,)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a file written by standoff backup")
    parser.add_argument(
        "--erasures", type=Path, action="append", default=[], help="each server's erasure log"
    )
    configuration.add_flags(parser, ("data", "database_url", "erasure_log"))


def run_command(args: argparse.Namespace) -> None:
    """Restore `args.file`, then replay the erasure logs."""
    settings = configuration.load_settings(args)
    erasure_logs = (
        [*args.erasures, settings.erasure_log_path]
        if settings.erasure_log_path.exists()
        else args.erasures
    )
    if not erasure_logs:
        raise SetupError(
            f"no erasure log at {settings.erasure_log_path}, so erased subjects would be restored: "
            "pass it as --erasures, "
            "or pass an empty file if it is lost"
        )
    restore_backup(settings, args.file, erasure_logs)
    print(f"Restored {args.file}, and replayed the erasures.")
