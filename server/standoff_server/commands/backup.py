"""Copy the database and the audit log to one file, without stopping the server.

Example:
    standoff backup monday.db --data /srv/standoff
"""

import argparse
from pathlib import Path

from standoff_server import settings as configuration
from standoff_server.errors import ServiceError
from standoff_server.store.backup.create import create_backup

EXPECTED_ERRORS = (ServiceError,)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the backup, which must not exist yet")
    configuration.add_flags(parser, ("data", "database_url"))


def run_command(args: argparse.Namespace) -> None:
    """Write a backup to `args.file`."""
    settings = configuration.load_settings(args)
    create_backup(settings, args.file)
    log_name = settings.erasure_log_path.name
    print(f"Wrote {args.file}. A restore will also need the newest {log_name}.")
