"""The context that a worker passes to each job."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from standoff_server.errors import RequestCancelledError

if TYPE_CHECKING:  # The API process imports jobs to submit them, and must not load the models.
    from standoff_models.pipeline import Pipeline
    from standoff_server.index.reader import IndexReader
    from standoff_server.store.reader import StoreReader


@dataclass
class WorkerContext:
    """A worker's models, read-only store and index, and the state of its current job."""

    pipeline: Pipeline
    store: StoreReader
    index: IndexReader
    is_cancelled: Callable[[], bool]
    stage_timings: list[tuple[str, float]] = field(default_factory=list)
    gallery_statistics: dict[int, Any] = field(default_factory=dict)  # jobs.galleries' cache
    # Persists between the jobs of one `PinnedWorker`. Other jobs get an empty one.
    pinned_state: dict[str, Any] = field(default_factory=dict)

    def raise_if_cancelled(self) -> None:
        """Raise `RequestCancelledError` if the scheduler has cancelled the current job."""
        if self.is_cancelled():
            raise RequestCancelledError("the request was cancelled")

    def iterate_until_cancelled[T](self, items: Iterable[T]) -> Iterator[T]:
        """Yield `items`, checking for cancellation before each."""
        for item in items:
            self.raise_if_cancelled()
            yield item

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Record the duration of the enclosed block as the stage `name`, for the metrics."""
        start_time = time.perf_counter()
        yield
        self.stage_timings.append((name, time.perf_counter() - start_time))
