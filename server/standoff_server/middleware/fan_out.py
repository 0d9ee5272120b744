"""Distributing one request's images over the workers, within the pixel budget."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from functools import partial

from standoff_server.jobs.pixel_budget import (
    ImageChunk,
    PixelBudgetExceeded,
    run_within_pixel_budget,
)
from standoff_server.middleware.context import RequestContext
from standoff_server.workers.context import WorkerContext


def fan_out[Chunk: ImageChunk, Result](
    context: RequestContext, job: Callable[[WorkerContext, Chunk], Result], chunks: Sequence[Chunk]
) -> AbstractAsyncContextManager[AsyncGenerator[Result]]:
    """Run `job` on each of `chunks`, and yield the results in order.

    All workers are used until an image is too large for that many concurrent decodes. The
    remaining chunks then run with less concurrency.
    """
    return aclosing(_iter_results(context, job, chunks))


async def _iter_results[Chunk: ImageChunk, Result](
    context: RequestContext, job: Callable[[WorkerContext, Chunk], Result], chunks: Sequence[Chunk]
) -> AsyncGenerator[Result]:
    completed_count, window_size = 0, len(chunks)
    while completed_count < len(chunks):
        window = chunks[completed_count : completed_count + window_size]
        concurrency = min(len(window), context.worker_count)
        guarded_job = partial(run_within_pixel_budget, job=job, concurrency=concurrency)
        async with context.run_jobs(guarded_job, window) as results:
            async for result in results:
                if isinstance(result, PixelBudgetExceeded):
                    window_size = result.max_concurrency
                    break
                completed_count += 1
                yield result
