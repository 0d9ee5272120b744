"""The camera client: decodes sources locally and streams only their frames to the server."""
