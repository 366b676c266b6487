import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.events import EVENTS_FILE, EVENTS_FORMAT, EventLog, number, read_events


def test_an_event_is_on_disk_when_emit_returns(tmp_path):
    event = EventLog(tmp_path / "new").emit("step", replica=0, loss=1.5)
    assert list(read_events(tmp_path / "new")) == [event]
    assert event["time"] > 1e9


def test_a_given_time_is_kept(tmp_path):
    assert EventLog(tmp_path).emit("step", time=3.0)["time"] == 3.0


def test_odd_values_are_written_as_strict_json(tmp_path):
    EventLog(tmp_path).emit("step", loss=math.nan, nested={"a": (-math.inf, np.float32(2))}, path=tmp_path)
    event = json.loads((tmp_path / EVENTS_FILE).read_text(), parse_constant=pytest.fail)
    assert math.isnan(number(event, "loss"))
    assert event["nested"] == {"a": ["-inf", 2.0]}
    assert event["path"] == str(tmp_path)


def test_a_torn_line_costs_only_itself(tmp_path):
    log = EventLog(tmp_path)
    log.emit("first")
    with log.path.open("ab") as other_writer:
        other_writer.write(b'{"event": "torn\xe2\x82')
    assert [event["event"] for event in read_events(tmp_path)] == ["first"]
    log.emit("second")
    assert [event["event"] for event in read_events(tmp_path)] == ["first", "second"]


def test_concurrent_writers_lose_nothing(tmp_path):
    logs = [EventLog(tmp_path), EventLog(tmp_path)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: logs[i % 2].emit("step", step=i, detail="x" * 9000), range(400)))
    assert sorted(event["step"] for event in read_events(tmp_path)) == list(range(400))


def test_a_full_disk_warns_once_and_never_raises(tmp_path, caplog):
    (tmp_path / EVENTS_FILE).symlink_to("/dev/full")
    log = EventLog(tmp_path)
    assert [log.emit("step", step=step)["step"] for step in range(3)] == [0, 1, 2]
    log.close()
    assert len(caplog.records) == 1
    assert "No space left" in caplog.text


def test_a_newer_format_is_refused_by_name(tmp_path):
    EventLog(tmp_path).emit("job_started", format=EVENTS_FORMAT + 1)
    with pytest.raises(ConfigError, match=f"has format {EVENTS_FORMAT + 1}.*upgrade"):
        list(read_events(tmp_path))
