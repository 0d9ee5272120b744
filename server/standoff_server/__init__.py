"""The Standoff server: thin servicers over a transport-free core, a store and an index."""
