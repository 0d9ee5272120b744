"""The SDK's retry policy, tested with a fake clock."""

from types import SimpleNamespace

import grpc
import pytest

from standoff import ResourceExhaustedError, StandoffError, connection
from standoff.errors import REASON_KEY
from tests.support import assert_raises_reason


def make_exhausted_error(reason):
    return SimpleNamespace(
        code=lambda: grpc.StatusCode.RESOURCE_EXHAUSTED,
        details=lambda: "refused",
        trailing_metadata=lambda: ((REASON_KEY, reason),),
    )


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(connection, "time", clock)
    return clock


def make_retry_state(timeout):
    return connection.RetryState(
        SimpleNamespace(addresses=["127.0.0.1:1"], round_robin_counter=iter([0]), timeout=timeout)
    )


@pytest.mark.parametrize("timeout", [0.5, 30])
def test_overload_is_retried_only_while_enough_timeout_remains(clock, timeout):
    retry_state = make_retry_state(timeout)
    with assert_raises_reason(ResourceExhaustedError, "OVERLOADED"):
        while True:
            clock.now += retry_state.record_failure(make_exhausted_error("OVERLOADED"))
            assert retry_state.remaining_seconds >= timeout / 4
    assert clock.now > timeout / 4


def test_rate_limit_is_not_retried(clock):
    with assert_raises_reason(ResourceExhaustedError, "RATE_LIMITED"):
        make_retry_state(30).record_failure(make_exhausted_error("RATE_LIMITED"))


def make_cancelled_error(details):
    return SimpleNamespace(
        code=lambda: grpc.StatusCode.CANCELLED, details=lambda: details, trailing_metadata=tuple
    )


def test_server_cancellation_is_retried_but_local_cancellation_is_not(clock):
    assert make_retry_state(30).record_failure(make_cancelled_error("CANCELLED")) < 1
    with assert_raises_reason(StandoffError, "CANCELLED"):
        make_retry_state(30).record_failure(make_cancelled_error("Channel closed!"))
