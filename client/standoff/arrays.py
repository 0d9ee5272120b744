"""Conversion between NumPy arrays and the `Array` message, for the client and the server."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from standoff.errors import InvalidArgumentError
from standoff.v1 import standoff_pb2 as pb

MAX_MESSAGE_BYTES = 256 * 2**20
_SUPPORTED_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")


def encode_array(values: ArrayLike) -> pb.Array:
    """Encode `values` as a little-endian `Array`. Unsupported numeric dtypes become float32."""
    array = np.asarray(values)
    if array.ndim > 3 or array.ndim == 0:
        raise InvalidArgumentError(f"array must have 1 to 3 dimensions, got shape {array.shape}")
    if array.dtype.kind not in "uif":
        raise InvalidArgumentError(f"array dtype must be numeric, got {array.dtype}")
    dtype_name = array.dtype.name if array.dtype.name in _SUPPORTED_DTYPES else "float32"
    data = array.astype(np.dtype(dtype_name).newbyteorder("<"), copy=False).tobytes()
    return pb.Array(data=data, shape=array.shape, dtype=dtype_name)


def decode_array(message: pb.Array) -> NDArray[Any]:
    """Validate `message` and return its data as a read-only array."""
    if message.dtype not in _SUPPORTED_DTYPES:
        raise InvalidArgumentError(
            f"array dtype must be one of {', '.join(_SUPPORTED_DTYPES)}, got {message.dtype[:32]!r}"
        )
    dtype = np.dtype(message.dtype).newbyteorder("<")
    data = message.data
    shape = message.shape
    if not 1 <= len(shape) <= 3:
        raise InvalidArgumentError(f"array must have 1 to 3 dimensions, got {len(shape)}")
    if max(shape) > MAX_MESSAGE_BYTES:
        raise InvalidArgumentError(
            f"array dimensions must be <= {MAX_MESSAGE_BYTES:,}, got shape {shape}"
        )
    expected_bytes = math.prod(shape) * dtype.itemsize
    if expected_bytes != len(data):
        raise InvalidArgumentError(
            f"array data has {len(data)} bytes, expected {expected_bytes} "
            f"for dtype {message.dtype} and shape {shape}"
        )
    return np.frombuffer(data, dtype).reshape(shape)
