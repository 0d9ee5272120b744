"""Decoding of image files and arrays to pixels."""
