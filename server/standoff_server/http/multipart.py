"""In-memory parsing of multipart bodies.

Starlette's parser spools large files to disk, and decodes a part without a file name as text.
"""

import io

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from standoff_server.http.bodies import stream_body
from standoff_server.http.errors import build_invalid_argument_error

_MAX_PARTS = 1000


class _PartCollector:
    """The parser's callbacks, which collect each part's field name and content."""

    def __init__(self) -> None:
        self.parts: list[tuple[str, bytes]] = []
        self.is_complete = False
        self.content = io.BytesIO()
        self._field_name = ""
        self._header_name = self._header_value = b""

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            _, options = parse_options_header(self._header_value)
            self._field_name = options.get(b"name", b"").decode(errors="replace")
        self._header_name = self._header_value = b""

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self.content.write(memoryview(data)[start:end])

    def on_part_end(self) -> None:
        if len(self.parts) == _MAX_PARTS:
            raise build_invalid_argument_error(f"a form must have <= {_MAX_PARTS:,} parts")
        self.parts.append((self._field_name, self.content.getvalue()))
        self._field_name, self.content = "", io.BytesIO()

    def on_end(self) -> None:
        self.is_complete = True


async def read_parts(request: Request, max_bytes: int) -> list[tuple[str, bytes]]:
    """Return the field name and content of each part. The name of an unnamed part is empty."""
    _, options = parse_options_header(request.headers["content-type"])
    if not options.get(b"boundary"):
        raise build_invalid_argument_error("a multipart Content-Type must have a boundary")
    collector = _PartCollector()
    try:
        parser = MultipartParser(
            options[b"boundary"],
            {
                "on_header_field": collector.on_header_field,
                "on_header_value": collector.on_header_value,
                "on_header_end": collector.on_header_end,
                "on_part_data": collector.on_part_data,
                "on_part_end": collector.on_part_end,
                "on_end": collector.on_end,
            },
        )
        await stream_body(request, max_bytes, parser.write)
        if not collector.is_complete:
            raise build_invalid_argument_error("the multipart body has no closing boundary")
        return collector.parts.copy()
    except FormParserError:
        raise build_invalid_argument_error("the multipart body is malformed") from None
    finally:  # Free the buffers now, because a traceback may retain this frame.
        collector.parts.clear()
        collector.content.close()
