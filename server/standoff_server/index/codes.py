"""Product quantization: four bits per pair of dimensions, scanned with SIMD table lookups.

FAISS's plain fast-scan index must own its codes. The inverted-file variant scans any list, and a
list can be read from memory without a copy. A segment is therefore an inverted file with one list,
laid out in shared memory in FAISS's serialization format. That variant also scales its tables to
fit 16-bit sums, whereas the plain index before FAISS 1.16 overflows on high-dimensional templates.
"""

import struct
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from standoff_models.arrays import Floats
from standoff_models.matching.galleries import Ids

# FAISS's inverted-list header: tag, list count (1), code size, tag, length count (1), list length.
_HEADER = struct.Struct("=4sQQ4sQQ")
HEADER_BYTES = _HEADER.size
_CODE_BITS, _CENTROID_COUNT = 4, 16
_BLOCK_ROWS = 32  # FAISS interleaves the codes of this many rows
_TRAINING_ROWS, _TRAINING_ITERATIONS = 2048, 8  # sufficient for 16 centroids in two dimensions
_ENCODE_BATCH_ELEMENTS = 2**20  # bounds the working memory

Bytes = NDArray[np.uint8]


def _count_subquantizers(dimension: int) -> int:
    return dimension if dimension % 2 else dimension // 2


def _compute_code_bytes(dimension: int) -> int:
    return (_count_subquantizers(dimension) + 1) // 2


def _pad_row_count(row_count: int) -> int:
    return -(-row_count // _BLOCK_ROWS) * _BLOCK_ROWS


def compute_byte_size(row_count: int, dimension: int) -> int:
    """Return the size of the codes, row indices and centroids, excluding the header."""
    row_bytes = _compute_code_bytes(dimension) + 8
    return _pad_row_count(row_count) * row_bytes + 4 * dimension * _CENTROID_COUNT


def load_faiss() -> Any:
    """Return FAISS, limited to one thread. Small galleries never need this slow import."""
    import faiss

    faiss.omp_set_num_threads(1)  # The setting applies to the calling thread only.
    return faiss


@cache
def _get_float16_quantizer(dimension: int) -> Any:
    faiss = load_faiss()
    return faiss.ScalarQuantizer(dimension, faiss.ScalarQuantizer.QT_fp16)


def to_float32(vectors: Floats) -> Floats:
    """Convert float16 rows to float32, four times as fast as NumPy does."""
    load_faiss()
    converted: Floats = _get_float16_quantizer(vectors.shape[1]).decode(vectors.view(np.uint8))
    return converted


class QuantizedCodes:
    """The product-quantized codes of one segment, stored in memory that the caller owns."""

    def __init__(self, memory: Bytes, row_count: int, dimension: int) -> None:
        """Wrap `memory`, which starts with the header. The header must end 32-byte aligned."""
        self._memory, self._row_count, self._dimension = memory, row_count, dimension
        self._code_bytes = _compute_code_bytes(dimension)
        self._padded_row_count = _pad_row_count(row_count)
        codes_end = HEADER_BYTES + self._padded_row_count * self._code_bytes
        indices_end = codes_end + self._padded_row_count * 8
        self._blocks = memory[HEADER_BYTES:codes_end].reshape(-1, _BLOCK_ROWS * self._code_bytes)
        self._row_indices = memory[codes_end:indices_end].view(np.int64)
        self._centroids = memory[indices_end:].view(np.float32)
        self._index: Any = None

    def _create_encoder(self) -> Any:
        faiss, dimension = load_faiss(), self._dimension
        return faiss.IndexPQFastScan(
            dimension, _count_subquantizers(dimension), _CODE_BITS, faiss.METRIC_INNER_PRODUCT
        )

    def encode_vectors(self, vectors: Floats) -> None:
        """Train the quantizer on float16 `vectors`, and write their codes and the header."""
        faiss, encoder = load_faiss(), self._create_encoder()
        encoder.pq.cp.niter = _TRAINING_ITERATIONS
        encoder.pq.cp.min_points_per_centroid = 1
        training_rows = np.random.default_rng(0).permutation(self._row_count)[:_TRAINING_ROWS]
        encoder.train(to_float32(vectors[training_rows]))
        self._centroids[:] = faiss.vector_to_array(encoder.pq.centroids)
        batch_rows = _pad_row_count(_ENCODE_BATCH_ELEMENTS // self._dimension)
        for start in range(0, self._row_count, batch_rows):
            encoder.reset()
            encoder.add(to_float32(vectors[start : start + batch_rows]))
            blocks = self._blocks[start // _BLOCK_ROWS : (start + batch_rows) // _BLOCK_ROWS]
            blocks[:] = faiss.AlignedTable_to_array(encoder.codes).reshape(blocks.shape)
        self._row_indices[:] = np.arange(self._padded_row_count)
        self._row_indices[self._row_count :] = -1
        header = _HEADER.pack(b"ilar", 1, self._code_bytes, b"full", 1, self._padded_row_count)
        self._memory[:HEADER_BYTES] = np.frombuffer(header, np.uint8)

    def erase_rows(self, rows: Ids) -> None:
        """Overwrite the codes of `rows` with random bytes.

        Zeroed codes would all have the same score, and could fill a shortlist.
        """
        encoder, rng = self._create_encoder(), np.random.default_rng()
        packer = encoder.get_CodePacker()
        packer.thisown = True
        for row in rows.tolist():
            packer.pack_1(np.frombuffer(rng.bytes(self._code_bytes), np.uint8), row, self._blocks)

    def _open_index(self) -> Any:
        faiss, dimension = load_faiss(), self._dimension
        coarse_quantizer = faiss.IndexFlatIP(dimension)
        coarse_quantizer.add(np.zeros((1, dimension), np.float32))
        index = faiss.IndexIVFPQFastScan(
            coarse_quantizer,
            dimension,
            1,
            _count_subquantizers(dimension),
            _CODE_BITS,
            faiss.METRIC_INNER_PRODUCT,
        )
        faiss.copy_array_to_vector(self._centroids, index.pq.centroids)
        pointer, byte_count = faiss.swig_ptr(self._memory), len(self._memory)
        reader = faiss.ZeroCopyIOReader(pointer, byte_count)
        inverted_lists: Any = faiss.read_InvertedLists(reader)
        inverted_lists.thisown = False
        index.replace_invlists(inverted_lists, True)
        index.by_residual, index.is_trained, index.ntotal = False, True, self._padded_row_count
        return index

    def search_shortlist(self, queries: Floats, count: int) -> Ids:
        """Return each query's `count` rows with the best approximate scores, padded with -1."""
        load_faiss()
        if self._index is None:
            self._index = self._open_index()
        rows: Ids = self._index.search(queries, count)[1]
        return rows
