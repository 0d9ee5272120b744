"""The gRPC transport, which converts between gRPC calls and the dispatcher."""
