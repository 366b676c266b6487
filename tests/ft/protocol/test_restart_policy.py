"""When a slot is filled again, and when a host is retired."""

from torchtitan_monarch.ft.protocol.restart_policy import HostFailures, restart_delay


def test_restarts_back_off_and_a_slot_that_was_given_up_rests_for_up_to_an_hour():
    delays = [restart_delay(count, max_restarts=4, backoff_seconds=20) for count in range(1, 9)]
    assert delays == [0, 20, 40, 60, 1200, 2400, 3600, 3600]


def test_a_host_is_retired_for_failures_within_an_hour():
    record = HostFailures(3)
    times = [("a", 0), ("a", 3000), ("b", 3001), ("a", 3700), ("a", 3800)]
    assert [record.record_failure(host, now) for host, now in times] == [False] * 4 + [True]
    record.record_failure("b", 3900), record.clear_last_failure("b")
    assert not record.record_failure("b", 3901)


def test_a_retirement_ends_and_each_is_longer_than_the_last():
    record = HostFailures(3)
    assert record.retire("a", 100) == 600
    assert [record.take_rested(now) for now in (699, 700, 701)] == [[], ["a"], []]
    assert [record.retire("a", 1000) for _ in range(7)] == [1200, 2400, 4800, 9600, 19200, 21600, 21600]
