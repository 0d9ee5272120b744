"""One process for each GPU, which owns its sessions and its index, and batches all workers."""
