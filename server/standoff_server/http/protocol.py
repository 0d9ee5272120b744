"""uvicorn's HTTP protocol, with the limits on request headers that it lacks."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HEADER_TIMEOUT_SECONDS = 10.0
_MAX_HEADER_BYTES = 2**19  # larger than one socket read, which may also hold the previous body


class HeaderLimitProtocol(HttpToolsProtocol):
    """Closes a connection whose request headers are too slow or too large.

    The timeout also ends a connection that keeps sending the body of a rejected request.
    """

    _header_timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None  # None unless the parser is within a request's headers

    def _start_header_timer(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(_HEADER_TIMEOUT_SECONDS, self.transport.abort)

    def _cancel_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        if self.cycle and self.cycle.response_complete:  # Any data cancels the keep-alive timeout.
            self._start_header_timer()
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.transport.abort()

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._cancel_header_timer()
        super().on_headers_complete()
