"""The API's routes. Each builds a call with `standoff.calls` and dispatches it."""
