"""The HTTP transport: convert, dispatch, convert back. It also serves the console."""
