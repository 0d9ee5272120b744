"""Upgrades to the current database format: schema migrations and format 1 data migrations."""
