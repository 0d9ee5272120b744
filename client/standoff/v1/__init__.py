"""Generated from proto/standoff/v1 by `make proto`."""
