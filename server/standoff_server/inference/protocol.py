"""The messages between an inference process and its peers.

A worker has a socket and a shared buffer. It writes its inputs to the buffer, and sends a small
pickled request. The process overwrites the inputs with the outputs, and replies. The API process
has a separate control connection, on which it sends a `Command` and its arguments.
"""

import pickle
from dataclasses import dataclass, field
from enum import Enum, auto

BUFFER_BYTES = 12 * 2**20  # holds the largest detector input, and a sampling grid beside chips
MAX_MESSAGE_BYTES = 2**16
OFFSET_BYTES = 8  # A worker connects by sending its buffer's offset, its socket and its buffer.
MAX_SEARCH_QUERIES = 64

# Requests are plain tuples, which unpickle several times as fast as instances. Each is an operation
# and a row count, and requests with equal operations share a batch.
OPEN = "open"  # (OPEN, role, warping): the reply is a `NetworkDescription` or a `ModelError`
RUN = "run"  # (RUN, role, warping, image size): uint8 images in, float32 rows out
SEARCH = "search"  # (SEARCH, segment keys, length, dimension): float32 queries in, int64 rows out
DONE_REPLY = pickle.dumps(None)


class Command(Enum):
    LOAD_SEGMENT = auto()
    ERASE_ROWS = auto()
    FREE_SEGMENT = auto()
    START_SERVING = auto()
    GET_STATISTICS = auto()


@dataclass(frozen=True)
class AcceleratorSpec:
    """How to start one inference process."""

    name: str  # for logs and errors
    factory_path: str  # "module:name" of an `Accelerator` factory; the API process loads none
    environment: dict[str, str] = field(default_factory=dict)


def get_grid_offset(image_bytes: int) -> int:
    """Return the aligned offset of the sampling grid that follows `image_bytes` of images."""
    return image_bytes + -image_bytes % 64
