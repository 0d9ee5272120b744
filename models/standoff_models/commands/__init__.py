"""Subcommands that need models but no server."""
