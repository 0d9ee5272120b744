"""Re-encode the stored crops of galleries with the --pack models, without stopping the server.

An interrupted run is resumable. When it completes, restart the server with the same --pack.
It refuses models with which a gallery that can match now could not, unless you pass --force.

Example:
    standoff reindex --data /srv/standoff --pack new-pack
"""

import argparse
from contextlib import closing

from rich.console import Console
from rich.progress import Progress

from standoff.cli.common import format_printable
from standoff_models.errors import ModelError
from standoff_models.packs.registry import ModelRegistry
from standoff_models.pipeline import Pipeline
from standoff_models.runtime.sessions import Runtime
from standoff_server import settings as configuration
from standoff_server.commands.reindex_checks import ModelChangeChecker
from standoff_server.errors import ServiceError, SetupError
from standoff_server.maintenance.reindexing import Reindexer
from standoff_server.services.encoding import EncodingService
from standoff_server.store.audit import PendingAuditEntry
from standoff_server.store.db.migrations import format_1_data
from standoff_server.store.repositories import galleries
from standoff_server.store.store import Store

EXPECTED_ERRORS = (ServiceError, ModelError)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gallery", action="append", help="a gallery to encode; default: all")
    parser.add_argument(
        "--force", action="store_true", help="go on even if a gallery would no longer match"
    )
    configuration.add_flags(parser, (*configuration.STORE_FLAGS, "models", "pack", "device"))


def _report_losses(args: argparse.Namespace, losses: list[str]) -> None:
    """Print `losses`, and raise `SetupError` if there are any and `--force` was not passed."""
    for loss in losses:
        print(format_printable(loss))
    if losses and not args.force:
        raise SetupError(
            "these models would turn matching off, so do not serve them yet; "
            "run standoff calibrate for the pack, or pass --force"
        )


def run_command(args: argparse.Namespace) -> None:
    """Encode the missing templates of each selected gallery, and audit the reindex."""
    settings = configuration.load_settings(args)
    with closing(Store(settings, serving=False)) as store:
        registry = ModelRegistry(settings.pack, settings.models)
        format_1_data.rename_template_spaces(store.database, registry.renamed_spaces)
        pipeline = Pipeline(registry, Runtime.from_device(settings.device))
        reindexer = Reindexer(EncodingService.from_pipeline(pipeline), store)
        with store.database.begin_read() as connection:
            gallery_names = args.gallery or [
                gallery.name for gallery in galleries.list_galleries(connection)
            ]
        for role, loss in registry.disabled_models.items():
            print(f"The {role} does not fit this face encoder: {loss}")
        builtin_pipeline = Pipeline(ModelRegistry((), settings.models), pipeline.runtime)
        checker = ModelChangeChecker(store, pipeline, builtin_pipeline)
        _report_losses(
            args, [loss for name in gallery_names for loss in checker.predict_losses(name)]
        )
        for name in gallery_names:
            for space in reindexer.ensure_spaces(name):
                with Progress(console=Console(stderr=True), transient=True) as progress:
                    encoded_count = sum(
                        progress.track(reindexer.fill_space(name, space), description="Encoding")
                    )
                print(format_printable(f"{name}: encoded {encoded_count} photos into {space.name}"))
                for subject in reindexer.list_subjects_without_crops(name, space):
                    print(
                        format_printable(
                            f"{name}: needs re-enrolment, having an imported template: {subject}"
                        )
                    )
            store.audit.append_entry(PendingAuditEntry("Reindex", gallery=name)).result()
        _report_losses(args, [loss for name in gallery_names for loss in checker.find_losses(name)])
