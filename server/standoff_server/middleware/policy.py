"""The types of the handler table."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from standoff_server.workers.fair_queue import WorkloadClass


@dataclass(frozen=True)
class RpcPolicy:
    """The access, admission and audit rules that the dispatcher applies to an RPC."""

    role: str | None  # None allows any valid key
    workload: WorkloadClass = WorkloadClass.ADMIN
    requires_all_galleries: bool = False  # Reject keys that are restricted to some galleries.
    gallery_is_optional: bool = False  # The handler authorizes a request with no gallery itself.
    throttled: bool = False  # Delay a stream that exceeds its key's rate limit; do not end it.
    audited: bool = True  # Failures are audited regardless.


@dataclass(frozen=True)
class RpcHandler:
    """An RPC's function, which takes the request and the `RequestContext`, and its policy.

    A plain function runs in a thread. A coroutine function runs on the event loop and must not
    block. An async generator serves a stream, and receives an async iterator of requests.
    """

    function: Callable[..., Any]
    policy: RpcPolicy

    @cached_property
    def is_blocking(self) -> bool:
        return not (
            inspect.iscoroutinefunction(self.function) or inspect.isasyncgenfunction(self.function)
        )
