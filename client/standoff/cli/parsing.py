"""The argument parser of every subcommand."""

import argparse
from typing import Any

_SEEN_FLAGS = "_seen_flags"


class _StoreOnceAction(argparse.Action):
    """Stores a flag's value, and rejects a second, different one instead of keeping the last."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        seen_flags = vars(namespace).setdefault(_SEEN_FLAGS, {})
        if option_string and seen_flags.setdefault(self.dest, values) != values:
            # The values are left out, since a flag such as --database-url may hold a password.
            raise argparse.ArgumentError(self, "takes one value, but was repeated with another")
        setattr(namespace, self.dest, values)


class CommandParser(argparse.ArgumentParser):
    """An `ArgumentParser` whose single-valued flags cannot be repeated with different values."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        for action_name in (None, "store"):
            self.register("action", action_name, _StoreOnceAction)
