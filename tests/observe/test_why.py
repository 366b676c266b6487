"""`status`, the report and the console say why."""

import io
import json
import subprocess
import sys
import time
from dataclasses import asdict

import pytest
from scripted_run import TRACEBACK, ScriptedRun

from torchtitan_monarch.observe import report, status
from torchtitan_monarch.observe.console import Console
from torchtitan_monarch.observe.facts import BLAMELESS_CAUSES
from torchtitan_monarch.observe.state import JobState
from torchtitan_monarch.observe.summary import summarize
from torchtitan_monarch.observe.wording import brief, gist
from torchtitan_monarch.store.events import EVENTS_FILE

ERROR = "RuntimeError: HIP error: an illegal memory access"


class Run(ScriptedRun):
    """It happens now, and its commits have epochs."""

    epoch = 1

    def __init__(self, run_dir, num_replicas=2):
        super().__init__(run_dir, num_replicas)
        self.now = time.time()

    def emit(self, event, after=0.0, **fields):
        if event == "commit":
            fields = {"epoch": self.epoch, "index": fields["step"] // 10, "steps": 10, **fields}
        if event == "step":
            fields = {"lr": 1e-5 * fields["step"], "grad_norm": 1.0 + fields["replica"], **fields}
        super().emit(event, after, **fields)
        return self

    def status(self):
        return status.snapshot(summarize(self.dir))


def test_an_error_that_all_share_is_one_incident_with_its_real_error(tmp_path, capsys):
    run = Run(tmp_path, 3).launch(sync_steps=10).round().round()
    for _ in range(2):
        run.fail(0, after=60, step=23).fail(1, after=15, step=23)
        run.emit("checkpoint", step=20, path="step-20", is_rescue=True).fail(2, cause="restart", detail="")
        run.emit("job_restarted", detail="all start again from disk.")
    now = run.finish("failed", detail=f"Every replica fails with the same error:\n{TRACEBACK}").status()
    (incident,) = now["incidents"]
    assert (incident["who"], incident["step"], incident["error"]) == ("replica 0", 23, ERROR)
    assert (incident["num_failures"], incident["replicas"]) == (6, [0, 1, 2])
    assert (incident["raised_at"], incident["outcome"]) == ("train.py:7 in step", "unrecovered")
    assert now["findings"][0] == f"The job failed: Every replica fails with the same error: {ERROR}"
    assert now["failures_by_host"] == {}
    assert "mend the recipe" in now["advice"] and now["advice"].endswith("resume from step 20.")
    status.main(tmp_path, as_json=False)
    assert f"    {ERROR}\n    raised at train.py:7 in step\n" in capsys.readouterr().out


def test_failures_with_a_recovery_between_them_are_apart(tmp_path):
    run = Run(tmp_path).launch().round()
    run.emit("fault_injected", replica=1, kind="kill").fail(1, cause="signal").recover(1).round()
    now = run.fail(1, cause="hang").fail(1, after=99, cause="startup").status()
    assert [(i["cause"], i["num_failures"], i["outcome"], i["seconds"]) for i in now["incidents"]] == [
        ("signal", 1, "recovered", 15),
        ("hang", 2, "ongoing", None),
    ]
    assert "[chaos]" in now["incidents"][0]["advice"]
    assert (now["advice"], now["waiting_for"]) == (None, None)


def test_a_batch_that_crashes_twice_is_one_incident(tmp_path):
    crash = {"cause": "signal", "detail": "killed by SIGSEGV", "batch": 14}
    run = Run(tmp_path).launch().round().fail(1, **crash).recover(1).fail(1, **crash)
    run.emit("bad_batch", replica=1, batch=14, detail="Batch 14 has crashed it twice")
    now = run.finish("failed").status()
    assert [incident["effects"] for incident in now["incidents"]] == [
        ["bad data: Batch 14 has crashed it twice"]
    ]
    assert "max_skipped_batches" in now["advice"]


def test_a_real_crash_shows_its_fatal_line_and_top_frame(tmp_path):
    (tmp_path / "recipe.py").write_text(
        "import ctypes, psutil\ndef load():\n    ctypes.memset(0, 0, 1)\nload()"
    )
    command = [sys.executable, "-X", "faulthandler", tmp_path / "recipe.py"]
    dump = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr
    modules = dump.strip().rpartition("\n")[2]
    assert modules.startswith("Extension modules")
    run = Run(tmp_path).launch().fail(1, cause="signal", detail=f"killed by SIGSEGV\n\nrank 1:\n{dump}")
    now = run.finish("failed", detail=f"Too few can start. Last error: {modules}").status()
    assert now["incidents"][0]["error"] == (
        f"killed by SIGSEGV: Fatal Python error: Segmentation fault, at {tmp_path.name}/recipe.py:3 in load"
    )
    assert now["findings"] == ["The job failed: Too few can start."]
    assert "Extension modules" not in report.render(summarize(tmp_path))


def test_an_abort_shows_the_native_exception_from_the_log(tmp_path):
    detail = "killed by SIGABRT\n\nrank 1:\nFatal Python error: Aborted"
    run = Run(tmp_path).launch().fail(1, cause="signal", detail=detail, log="replica.log")
    assert run.status()["incidents"][0]["error"] == "killed by SIGABRT: Fatal Python error: Aborted"
    (tmp_path / "replica.rank-1.log").write_text("terminate called after throwing\n  what():  sizes differ\n")
    assert run.status()["incidents"][0]["error"].endswith("Aborted: sizes differ")


STACK = 'hread 0x1 (most recent call first):\n  File "/a/b/c.py", line 2 in f\n  File "d.py", line 9 in g'


@pytest.mark.parametrize(
    ("detail", "expected"),
    [
        (f"step 5 hangs\n\nrank 0:\nCurrent t{STACK}", "step 5 hangs: at b/c.py:2 in f"),
        (
            f"it crashed\n\nrank 1:\nFatal Python error: Aborted\n\nT{STACK}\n\nrank 0:\nCurrent t{STACK}",
            "it crashed: Fatal Python error: Aborted",
        ),
        (TRACEBACK.replace("HIP", "first") + f"\nDuring handling:\n\n{TRACEBACK}more lines", ERROR),
        (f"{TRACEBACK}\nrank 1:\nCurrent t{STACK}", ERROR),
    ],
)
def test_the_line_that_says_most(detail, expected):
    assert gist(detail) == brief(detail) == expected


@pytest.mark.parametrize("cause", BLAMELESS_CAUSES)
def test_an_end_on_purpose_is_no_failure_of_the_host(tmp_path, cause):
    now = Run(tmp_path).launch().round().fail(1, cause=cause).status()
    assert (now["failures_by_host"], now["failures_by_cause"]) == ({}, {cause: 1})


def test_a_wait_is_named_until_the_next_commit(tmp_path):
    run = Run(tmp_path).launch().round()
    now = run.emit("waiting", detail="waiting for the Lighthouse").status()
    assert (now["status"], now["waiting_for"]) == ("waiting", "the Lighthouse")
    assert now["findings"] == ["The job is waiting for the Lighthouse"]
    assert now["advice"]
    now = run.round().status()
    assert (now["status"], now["waiting_for"], now["advice"]) == ("running", None, None)


def test_an_excused_replica_and_a_slot_that_was_given_up_come_back(tmp_path):
    run = Run(tmp_path).launch().round()
    run.up.remove(1)
    now = run.emit("replica_excused", 4, replica=1, detail="frozen").round().status()
    assert (now["replicas"][1]["state"], now["num_up"], now["num_failures"]) == ("excused", 1, 0)
    run.emit("replica_readmitted", replica=1).emit("replica_rejoined", replica=1, donor=0, reason="stale")
    now = run.round(joiners=(1,)).status()
    assert [(i["cause"], i["error"], i["seconds"]) for i in now["incidents"]] == [("excused", "frozen", 20)]
    assert (now["slot_seconds"]["lost"], now["slot_seconds"]["recovery"]) == (4, 20)

    assert run.fail(1).emit("replica_given_up", replica=1).round().status()["advice"]
    now = run.recover(1).status()
    assert (now["replicas"][1]["state"], now["replicas"][1]["restarts"]) == ("training", 1)
    assert (now["slot_seconds"]["vacant"], now["findings"], now["advice"]) == (10, [], None)


@pytest.mark.parametrize("fields", [{}, {"step": 20}])
def test_going_back_to_a_live_copy_undoes_only_the_steps_after_it(tmp_path, fields):
    run = Run(tmp_path).launch().round().round().round().fail(0).emit("job_restarted", **fields)
    run.step, run.epoch = 20, 2
    run.round().round()
    summary = summarize(tmp_path)
    assert [rewind.step for rewind in summary.rewinds] == [20]
    assert [commit.step for commit in summary.commits] == [10, 20, 30, 40]
    assert [loss.step for loss in summary.losses][:20] == list(range(1, 21))


def test_events_that_an_outage_held_back_give_the_same_figures(tmp_path):
    run = Run(tmp_path).launch().round()
    start = len(run.events)
    for _ in range(80):
        run.round(blocked_seconds=6)
    held, end = run.events[start:], len(run.events)
    run.now += 6
    run.emit("warning", detail="the controller is back").round().finish()
    expected = summarize(tmp_path)
    held.sort(key=lambda event: event["replica"])
    late = [*run.events[:start], run.events[end], *held, *run.events[end + 1 :]]
    (tmp_path / EVENTS_FILE).write_text("".join(json.dumps(event) + "\n" for event in late))

    summary = summarize(tmp_path)
    assert (summary.losses, summary.commits) == (expected.losses, expected.commits)
    assert asdict(summary.state.time_spent) == asdict(expected.state.time_spent)
    live = JobState()
    for event in late:
        live.apply(event)
    assert (live.num_commits, live.num_forks) == (82, 0)


def test_events_after_the_end_leave_the_job_ended(tmp_path):
    run = Run(tmp_path).launch().round().emit("job_finished", status="stopped", step=10)
    now = run.emit("stop_requested").emit("waiting").fail(1, cause="outage").status()
    assert (now["status"], now["waiting_for"]) == ("stopped", None)
    assert {replica["state"] for replica in now["replicas"]} == {"ended"}


def test_a_rollback_moves_the_last_checkpoint(tmp_path):
    run = Run(tmp_path).launch().round().round().emit("checkpoint", step=20, path="step-20")
    run.launch(step=10).emit("checkpoint_set_aside", path="step-20")
    assert run.status()["checkpoint_step"] == 10


def test_the_report_has_the_rate_the_norm_and_the_checkpoints(tmp_path):
    run = Run(tmp_path).launch().round().emit("checkpoint", step=10, path="saved/step-10", is_rescue=True)
    now = run.emit("exported", step=10, path="final/step-10").finish().status()
    assert (now["lr"], now["grad_norm"]) == (pytest.approx(1e-4), 1.5)
    page = report.render(summarize(tmp_path))
    for wanted in (
        "Learning rate by step",
        "Gradient norm by step",
        "rescued",
        "saved/step-10",
        "final/step-10",
    ):
        assert wanted in page


def test_the_console_says_the_events_of_an_outage_and_a_resume(tmp_path):
    run, console = Run(tmp_path).launch().round(), Console(stream := io.StringIO())
    run.listeners.append(console)
    for _ in range(2):
        run.emit("config_changed", key="training.steps", old=10, new=20)
    run.emit("waiting", detail="waiting for the Lighthouse").emit(
        "replica_excused", replica=1, detail="frozen"
    )
    run.emit("batch_skipped", replica=1, batches=[14, 16]).fail(0, cause="preempted", detail="it left")
    run.finish("failed", detail=f"All fail:\n{TRACEBACK}")
    console.close()
    assert [line[10:] for line in stream.getvalue().splitlines() if " | " not in line][:5] == [
        "training.steps changes from 10 to 20",
        "waiting for the Lighthouse",
        "going on without replica 1 for now: frozen",
        "replica 1 skipped batches 14 up to 16",
        "replica 0 ended (preempted): it left",
    ]
    assert stream.getvalue().endswith(f"All fail: {ERROR}\nAll fail:\n{TRACEBACK}")
