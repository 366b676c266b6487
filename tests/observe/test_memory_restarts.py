"""Every view of a run is right for a job that goes on from a memory copy, or on a spare host."""

import io
import time

import pytest
from scripted_run import ScriptedRun

from torchtitan_monarch.observe import report, status
from torchtitan_monarch.observe.console import Console
from torchtitan_monarch.observe.summary import summarize
from torchtitan_monarch.observe.trained_data import data_after


class LoneRun(ScriptedRun):
    """One replica on the hosts a and b, with the spare c, has a memory copy of step 20, and is at step 30."""

    def __init__(self, run_dir):
        super().__init__(run_dir, num_replicas=1)
        self.now = time.time() - 100
        self.epoch = 1
        self.hosts = ["a", "b"]
        self.output = io.StringIO()
        self.listeners.append(Console(self.output))
        self.launch().emit("spare_hosts", hosts=["c"], num_wanted=1)
        self.emit("fault_cost", detail="A lost host costs little.")
        self.round().round().emit("memory_copy", step=20).round()

    def emit(self, event, after=0.0, **fields):
        if event == "commit":
            step = fields["step"]
            fields |= {"epoch": self.epoch, "index": step // 10, "data": [[0, step - 10, step]]}
        if event == "replica_started":
            fields["hosts"] = self.hosts
        super().emit(event, after, **fields)
        return self

    def go_on_from_memory(self, step):
        self._start(0)
        self.emit("job_restarted", step=step, is_from_memory=True, detail="from memory")
        self.emit("replica_ready", 3, replica=0, attempt=self.attempts[0])
        self.emit("restored", 1, replica=0, step=step, path=None, is_from_memory=True)
        self.step = step
        self.epoch += 1
        self.up = [0]
        return self

    def status(self):
        return status.snapshot(summarize(self.dir))

    def console_lines(self):
        self.listeners[0].close()
        return [line[10:] for line in self.output.getvalue().splitlines() if " | " not in line]


def test_only_the_steps_after_the_copy_are_undone(tmp_path):
    run = LoneRun(tmp_path).fail(0, cause="signal", detail="").go_on_from_memory(20)
    assert run.status()["memory_copy_step"] == 20
    now = run.round().round().status()
    assert (now["step"], now["num_undone_steps"], now["num_memory_restarts"]) == (40, 10, 1)
    assert (now["slot_seconds"]["lost"], now["slot_seconds"]["training"]) == pytest.approx((10, 40))
    assert (now["findings"], now["checkpoint_step"]) == ([], None)
    assert [(each["outcome"], each["effects"]) for each in now["incidents"]] == [
        ("recovered", ["restarting the job: from memory"])
    ]
    assert [commit.step for commit in summarize(tmp_path).commits] == [10, 20, 30, 40]
    assert data_after(str(tmp_path), 10) == [(0, 0, 40)]
    assert "restarts from memory: 1" in report.render(summarize(tmp_path))
    lines = run.console_lines()
    assert lines[1] == "note: A lost host costs little."
    assert lines[-3:] == [
        "the job goes back to step 20, which undoes 10 steps",
        "resuming at step 20 from a memory copy",
        "replica 0 is back after 14.0 s, with state from a memory copy",
    ]


def test_a_copy_that_fails_to_load_leads_on_to_the_disk(tmp_path):
    run = LoneRun(tmp_path).fail(0).emit("job_restarted", step=20, is_from_memory=True)
    now = run.emit("job_restarted").emit("restored", replica=0, step=10, path="step-10").status()
    assert (now["step"], now["num_undone_steps"], now["memory_copy_step"]) == (10, 20, None)
    assert now["num_memory_restarts"] == 0
    assert now["findings"] == ["The job went back to a checkpoint or an older copy 1 time."]


def test_a_restart_that_is_recorded_before_its_failure_belongs_to_that_failure(tmp_path):
    run = LoneRun(tmp_path).fail(0, cause="signal").go_on_from_memory(20).round()
    run.emit("job_restarted", detail="from disk").fail(0)
    assert [each["effects"] for each in run.status()["incidents"]] == [
        ["restarting the job: from memory"],
        ["restarting the job: from disk"],
    ]


@pytest.mark.parametrize("is_loss_known_first", [True, False])
def test_a_lost_host_is_blamed_alone_and_its_replacement_is_named(tmp_path, is_loss_known_first):
    run = LoneRun(tmp_path)
    if not is_loss_known_first:
        run.fail(0, cause="host_lost")
    run.emit("host_lost", host="b", detail="it is gone")
    if is_loss_known_first:
        run.fail(0, cause="host_lost")
    run.emit("host_replaced", host="b", replacement="c", was_spare=True)
    run.emit("spare_hosts", hosts=[], num_wanted=1).emit("host_lost", host="d", detail="a new spare")
    run.hosts = ["a", "c"]
    now = run.go_on_from_memory(20).round().status()
    (incident,) = now["incidents"]
    assert incident["effects"][:-1] == ["lost host b: it is gone", "spare host c takes the place of b"]
    assert "lost b:" in incident["advice"]
    assert (now["failures_by_host"], now["replicas"][0]["hosts"]) == ({"b": 1}, ["a", "c"])
    assert (now["spare_hosts"], now["num_spares_wanted"]) == ([], 1)


def test_status_shows_the_copy_and_the_spares_only_while_the_job_has_them(tmp_path, capsys):
    run = LoneRun(tmp_path)
    assert run.status()["memory_copy_age_seconds"] >= 75
    status.main(tmp_path, as_json=False)
    text = " ".join(capsys.readouterr().out.split())
    for wanted in ("memory copy at 20 (1 min", "spares 1 of 1 ready: c", "A lost host costs little."):
        assert wanted in text

    run.fail(0).emit("checkpoint", step=20, path="step-20", is_rescue=True, is_spill=True)
    now = run.finish("stopped").status()
    assert (now["memory_copy_step"], now["spare_hosts"], now["fault_cost"]) == (None, [], None)
    assert now["advice"].endswith("resume from step 20.")
    assert "rescued step 20 from the hosts' memory to step-20" in run.console_lines()
