"""When a slot is filled again, and when a host is retired."""

from torchtitan_monarch.ft.protocol.restart_policy import HostRecord, restart_delay


def test_restarts_back_off_and_a_slot_that_was_given_up_rests_for_up_to_an_hour():
    delays = [restart_delay(count, max_restarts=4, backoff_seconds=20) for count in range(1, 9)]
    assert delays == [0, 20, 40, 60, 1200, 2400, 3600, 3600]


def test_only_the_failures_within_an_hour_count_against_a_host():
    record = HostRecord().after_failure(0).after_failure(3000).after_failure(3700)
    assert record.failures == (3000, 3700)


def test_each_retirement_is_longer_than_the_last():
    record, ends = HostRecord(), []
    for _ in range(8):
        record = record.after_retirement(100)
        ends.append(record.retired_until - 100)
    assert ends == [600, 1200, 2400, 4800, 9600, 19200, 21600, 21600]
