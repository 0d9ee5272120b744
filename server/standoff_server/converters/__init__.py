"""Validation of request fields, and conversion between protobuf messages and internal types."""
