"""One handler class for each group of RPCs. `table` lists every RPC with its policy."""
