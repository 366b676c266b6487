import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from lab_network import wait_until

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.events import EventLog, number, read_events
from torchtitan_monarch.store.events import EVENTS_FILE, EVENTS_FORMAT, StepEvent


def record(run_dir, event, **fields):
    log = EventLog(run_dir)
    recorded = log.append({"event": event, **fields})
    assert log.close() == 0
    return recorded


def test_an_event_is_on_disk_when_the_log_is_closed(tmp_path):
    event = record(tmp_path / "new", "step", replica=0, loss=1.5)
    assert list(read_events(tmp_path / "new")) == [event]
    assert event["time"] > 1e9


def test_a_given_time_is_kept(tmp_path):
    assert record(tmp_path, "step", time=3.0)["time"] == 3.0


def test_odd_values_are_written_as_strict_json(tmp_path):
    record(tmp_path, "step", loss=math.nan, nested={"a": (-math.inf, np.float32(2))}, path=tmp_path)
    event = json.loads((tmp_path / EVENTS_FILE).read_text(), parse_constant=pytest.fail)
    assert math.isnan(number(event, StepEvent.loss))
    assert event["nested"] == {"a": ["-inf", 2.0]}
    assert event["path"] == str(tmp_path)


def test_a_torn_line_costs_only_itself(tmp_path):
    log = EventLog(tmp_path)
    log.append({"event": "first"})
    log.flush()
    with log.path.open("ab") as other_writer:
        other_writer.write(b'{"event": "torn\xe2\x82')
    assert [event["event"] for event in read_events(tmp_path)] == ["first"]
    log.append({"event": "second"})
    log.close()
    assert [event["event"] for event in read_events(tmp_path)] == ["first", "second"]


def test_concurrent_writers_lose_nothing(tmp_path):
    logs = [EventLog(tmp_path), EventLog(tmp_path)]
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda i: logs[i % 2].append({"event": "step", "step": i, "detail": "x" * 9000}), range(400)
            )
        )
    assert [log.close() for log in logs] == [0, 0]
    assert sorted(event["step"] for event in read_events(tmp_path)) == list(range(400))


def test_closing_on_a_full_disk_says_what_is_lost(tmp_path, caplog):
    (tmp_path / EVENTS_FILE).symlink_to("/dev/full")
    log = EventLog(tmp_path)
    assert [log.append({"event": "step", "step": step})["step"] for step in range(3)] == [0, 1, 2]
    wait_until(lambda: caplog.records)
    assert log.close(0.6) == 3
    warning, loss = caplog.messages
    assert "No space left" in warning
    assert "last 3 record(s)" in loss


def test_steps_are_dropped_first_and_the_log_says_so(tmp_path):
    (tmp_path / EVENTS_FILE).symlink_to("/dev/full")
    log = EventLog(tmp_path, max_bytes=10_000)
    for step in range(1000):
        log.append({"event": "step" if step % 100 else "warning", "step": step})
    (tmp_path / EVENTS_FILE).unlink()
    assert log.close() == 0
    events = list(read_events(tmp_path))
    steps = [event["step"] for event in events if "step" in event]
    assert steps == sorted(steps)
    assert {*range(0, 1000, 100), 999} < set(steps)
    assert 0 < sum(event.get("count", 0) for event in events) == 1000 - len(steps)


def test_a_process_that_never_closes_its_log_loses_nothing(tmp_path):
    code = "import sys; from torchtitan_monarch.observe.events import EventLog\n"
    code += "EventLog(sys.argv[1]).append({'event': 'a'})"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert [event["event"] for event in read_events(tmp_path)] == ["a"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    record(tmp_path, "job_started", format=EVENTS_FORMAT + 1)
    with pytest.raises(ConfigError, match=f"has format {EVENTS_FORMAT + 1}.*upgrade"):
        list(read_events(tmp_path))


def test_a_replica_adds_only_what_a_dead_controller_had_not_written(tmp_path):
    events = [{"time": 1000.5 + step, "event": "step", "step": step} for step in range(4)]
    controller, replica = EventLog(tmp_path), EventLog(tmp_path)
    for event in events[:2]:
        controller.append(event)
    controller.close()
    replica.emit_missing(events)
    replica.close()
    assert list(read_events(tmp_path)) == events
