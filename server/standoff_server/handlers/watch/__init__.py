"""The Watch RPC."""

from standoff_server.handlers.watch.stream import ConnectedCamera, WatchHandlers

__all__ = ["ConnectedCamera", "WatchHandlers"]
