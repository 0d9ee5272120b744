"""Engines, transactions, the schema and its migrations, and the encrypted vault table."""
