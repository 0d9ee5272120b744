"""The entry point of the server process behind `standoff.embedded()`."""

from standoff_server.workers.launching import ProcessLauncher


def main() -> None:
    launcher = ProcessLauncher(lazy_models=True)
    launcher.prestart_worker()  # Its imports run on another core, alongside the following one.
    from standoff_server.commands.embedded_server import serve_owner

    serve_owner(launcher)


if __name__ == "__main__":
    main()
