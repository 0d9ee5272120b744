"""Watchlist loading from a directory, a zip archive, a CSV file or a workbook."""
