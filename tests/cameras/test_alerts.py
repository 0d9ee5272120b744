"""Alert delivery by webhook and MQTT: retries, durability and erasure."""

import itertools
import json
import stat
import time
from email.utils import formatdate

import pytest
import standardwebhooks

from standoff import HealthEvent, StandoffError
from standoff.sites import delivery
from standoff.sites.alerts import RETRY_SECONDS, Alert
from standoff.sites.delivery import DeliveryError, RetrySchedule
from standoff.sites.router import AlertRouter
from standoff.sites.webhook import WebhookTransport, parse_retry_after
from tests.cameras.fakes import (
    Broker,
    get_delivered_events,
    get_published_events,
    serve_webhook,
)
from tests.cameras.site_files import parse_config
from tests.support import read_all_files, wait_until, write_self_signed_certificate


def make_event(detail, camera="gate"):
    return HealthEvent(camera, "down", "up", time.time(), detail)


def make_alert(detail="detail"):
    return Alert.from_event(make_event(detail), "webhook", "id")


def configure_router(router, camera="gate", **keys):
    lines = [f"{key} = '{value}'" for key, value in keys.items()]
    router.configure(parse_config("\n".join([*lines, f"[cameras.'{camera}']", "source = 0"])))
    return router


def get_details(events):
    return [event["detail"] for event in events]


@pytest.mark.parametrize("is_outage", [True, False])
def test_alert_is_retried_for_a_day_with_bounded_backoff(advance_clock, is_outage):
    schedule, now, waits = RetrySchedule(), 0.0, []
    schedule.add_alert(make_alert(), now)
    for elapsed in (0, 1, 13, 300, 3600, RETRY_SECONDS - 4000):
        advance_clock(elapsed)
        for _ in range(20):
            error = DeliveryError("failed", is_outage=is_outage)
            schedule.record_failure(schedule.entries.pop(), error, now)
        waits.append(schedule.get_wait_seconds(now))
        assert schedule.remove_expired() == []
    assert max(waits[:4]) < 20 and max(waits) <= 600
    advance_clock(100)
    assert (len(schedule.remove_expired()), schedule.entries) == (1, [])


def test_retry_after_pauses_the_destination():
    schedule = RetrySchedule()
    schedule.add_alert(make_alert(), 0)
    with serve_webhook([429]) as receiver, pytest.raises(DeliveryError) as exc_info:
        WebhookTransport(receiver.url, "secret").send_alert(make_alert())
    schedule.record_failure(schedule.entries.pop(), exc_info.value, 0)
    schedule.add_alert(make_alert(), 1)
    assert schedule.get_wait_seconds(1) == 119
    assert parse_retry_after(formatdate(time.time() + 600, usegmt=True)) == pytest.approx(
        590, abs=10
    )
    assert parse_retry_after("soon") == parse_retry_after("") == 0


def test_secret_without_prefix_is_a_raw_standard_webhooks_key():
    with serve_webhook() as receiver:
        WebhookTransport(receiver.url, "plain secret").send_alert(make_alert())
    ((_, headers, body),) = receiver.requests
    assert standardwebhooks.Webhook(b"plain secret").verify(body, dict(headers))["camera"] == "gate"


def test_rejected_alert_blocks_no_other_and_is_kept_privately(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "_IN_ORDER_SECONDS", 0)
    state_directory = tmp_path / "state"
    with serve_webhook() as receiver:
        receiver.select_status = lambda body: 400 if b"rejected" in body else 200
        router = configure_router(AlertRouter(state_directory), webhook=receiver.url)
        for detail in ("rejected", "second", "third"):
            router.publish_event(make_event(detail))
        wait_until(lambda: sum(sender.delivered_count for sender in router.senders.values()) == 2)
        with pytest.raises(StandoffError, match="another watcher"):
            configure_router(AlertRouter(state_directory), webhook=receiver.url)
        with pytest.raises(StandoffError, match="1 remain"):
            router.close(timeout=0)
    assert get_details(get_delivered_events(receiver)) == ["second", "third"]
    stored = read_all_files(state_directory)
    assert [word in stored for word in (b"rejected", b"second", b"hunter2")] == [True, False, False]
    for path in (state_directory, *state_directory.rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077


def test_queued_alerts_follow_a_corrected_url(tmp_path):
    with serve_webhook(itertools.repeat(404)) as wrong, serve_webhook() as right:
        router = configure_router(AlertRouter(tmp_path), webhook=wrong.url)
        router.publish_event(make_event("first"))
        configure_router(router, webhook=right.url).close(timeout=25)
    assert get_details(get_delivered_events(right)) == ["first"]


def test_queue_is_bounded_and_reports_what_it_drops(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_QUEUE_SIZE", 3)
    with serve_webhook(itertools.repeat(503)) as receiver:
        router = configure_router(AlertRouter(tmp_path), webhook=receiver.url)
        for index in range(10):
            router.publish_event(make_event(str(index)))
        with pytest.raises(StandoffError, match=r"deliver 10 of the alerts; [34] remain"):
            router.close(timeout=0)


def test_mqtt_over_tls_loses_nothing_across_a_broker_restart(tmp_path):
    certificate = write_self_signed_certificate(tmp_path, "broker")
    with Broker(tmp_path, certificate) as broker, broker.subscribe() as messages:
        camera, router = "north/#1", AlertRouter(tmp_path / "state")
        configure_router(router, camera, mqtt=f"{broker.url}/port", mqtt_ca=certificate[0])
        router.publish_event(make_event("before", camera))
        wait_until(lambda: get_published_events(messages))
        broker.stop()
        for detail in ("during", "still during"):
            router.publish_event(make_event(detail, camera))
        broker.start()
        router.close(timeout=25)
        wait_until(lambda: "still during" in get_details(get_published_events(messages)))
    details = get_details(get_published_events(messages))
    assert list(dict.fromkeys(details)) == ["before", "during", "still during"]
    assert {message.qos for message in messages} == {1}
    topics = {message.topic for message in messages}
    discovery = [json.loads(item.payload) for item in messages if item.topic.endswith("/config")]
    assert {sensor["state_topic"] for sensor in discovery} == {
        f"port/cameras/north%2F%231/{event_type}" for event_type in ("health", "sighting")
    }
    assert discovery[0]["availability_topic"] in topics
