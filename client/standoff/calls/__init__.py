"""Request builders and response parsers, one module for each group of RPCs.

A builder validates its arguments and returns a `UnaryCall`: a request message and the parser for
its response. It sends nothing. The SDK executes the call over gRPC and the server's HTTP routes
dispatch it in process, so both transports share their validation, field names and reason codes.
`standoff.methods` documents the parameters.
"""
