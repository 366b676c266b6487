"""Faults beside training: a thread that dies, a donor that serves nobody, and GPU memory that stays held."""

import json
import os

from audit import audit
from jobs import SUPPORT

GIB = 1 << 30
ENDLESS = {"training": {"steps": 100_000}, "is_paced": False, "step_seconds": 0.2}


def test_dead_threads_lead_to_recovery_and_a_donor_that_fails_every_joiner_is_named(new_job):
    job = new_job(
        base={"module": "ailing_recipe", "config": "ailing"}, monarch={"max_host_failures": 2}, **ENDLESS
    ).start()
    failure = job.wait_for("replica_failed", replica=1, attempt=0)
    assert failure["cause"] == "exception" and "_keep_beating" in failure["detail"]
    job.wait_for("warning", lambda warning: '"pulse" has raised MemoryError' in warning["detail"], replica=0)

    assert job.wait_for("replica_failed", replica=1, attempt=1)["cause"] == "donor"
    job.open_gate("donor")
    rejoined = job.wait_for("replica_rejoined", replica=1)
    job.wait_for("commit", lambda commit: commit["time"] > rejoined["time"], participants=[0, 1])
    job.process.terminate()
    job.finish(75)

    (named,) = job.events("donor_failing")
    assert named["replica"] == 0 and "Cannot allocate memory" in named["detail"]
    assert "replica 0 fails every joiner" in job.output
    assert not job.events("host_retired") and not job.events("replica_failed", replica=0)
    assert audit(job)


def test_a_host_is_waited_for_while_its_memory_falls_and_a_retired_one_is_checked_again(new_job, tmp_path):
    verdicts = tmp_path / "verdicts.json"
    job = new_job(
        base={"module": "ailing_recipe", "config": "short_retirements"},
        monarch={"max_host_failures": 9, "restart_backoff_seconds": 0.0},
        **ENDLESS,
    )
    job.environment["FAKE_PROBE_VERDICTS"] = str(verdicts)
    job.environment["PYTHONPATH"] += os.pathsep + str(SUPPORT / "fake_gpu_probe")

    def kill_replica_1(attempt, *next_verdicts):
        """Returns the host of its replacement."""
        verdicts.write_text(json.dumps(next_verdicts))
        job.signal_replica(1)
        (host,) = job.wait_for("replica_started", replica=1, attempt=attempt + 1)["hosts"]
        assert json.loads(verdicts.read_text()) == []
        return host

    job.start().wait_for("commit", participants=[0, 1])
    (first,) = job.events("replica_started", replica=1)[0]["hosts"]
    assert kill_replica_1(0, *[("held", size * GIB) for size in (150, 100, 50)], None) == first
    assert not job.events("host_retired")

    second = kill_replica_1(1, ("broken", None))
    job.wait_for("host_reinstated", host=first)
    assert kill_replica_1(2, ("broken", None), ("held", GIB), None) == first
    job.process.terminate()
    job.finish(75)
    assert [event["host"] for event in job.events("host_retired")] == [first, second]
    assert len([note for note in job.events("note") if f"Waiting for {first}" in note["detail"]]) == 2
