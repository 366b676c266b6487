"""What each replica logs becomes one figure for the job."""

import json

import pytest
from scripted_run import ScriptedRun

from torchtitan_monarch.observe import report, status
from torchtitan_monarch.observe.scalars import DashboardRows
from torchtitan_monarch.observe.state import JobState
from torchtitan_monarch.observe.summary import summarize

LOSS = "loss_metrics/global_avg_loss"


def log(run, replica, step, loss=1.0, loss_tokens=10, speed=1000, **scalars):
    scalars = {"throughput(tps)": speed / 8, "mfu(%)": speed / 25, **scalars}
    fields = {"loss": loss, "loss_tokens": loss_tokens, "tokens_per_second": speed, "scalars": scalars}
    run.emit("step", replica=replica, step=step, **fields)


def commit(run, step, *replicas):
    for replica in replicas:
        run.emit("commit", replica=replica, step=step, participants=run.up)


def rows_with(tag, run):
    state = JobState(with_scalars=True)
    rows = DashboardRows(state)
    found = [rows.of(fact) for event in run.events for fact in state.apply(event)]
    return {step: scalars for scalars, step in filter(None, found) if tag in scalars}


def test_each_kind_of_scalar_is_combined_in_its_own_way(tmp_path):
    run = ScriptedRun(tmp_path, num_replicas=3).launch()
    worst = {"loss_metrics/global_max_loss": 2.5, "memory/max_active(GiB)": 7}
    log(run, 0, 1, 2.0, 30, 1000, aux=1.0, lr=0.1, **worst)
    log(run, 1, 1, 6.0, 10, 1400, aux=5.0, lr=0.1, **dict.fromkeys(worst, 6.5))
    log(run, 2, 1, "nan", 0, 1200, aux="nan", lr=0.1, **{"loss_metrics/global_max_loss": "nan"})
    for replica in run.up:
        run.emit("scalars", replica=replica, step=1, scalars={"reward": replica})
    assert rows_with(LOSS, run)[1] == {
        LOSS: 3.0,
        "loss_metrics/global_max_loss": 6.5,
        "memory/max_active(GiB)": 7,
        "aux": 2.0,
        "lr": 0.1,
        "throughput(tps)": 150,
        "mfu(%)": 48,
        "fault_tolerance/tokens_per_second": 3600,
    }
    assert rows_with("reward", run) == {1: {"reward": 1}}


def test_a_late_report_is_awaited_a_slow_replica_counts_and_a_dead_one_is_idle(tmp_path):
    run = ScriptedRun(tmp_path).launch()
    log(run, 0, 1, loss=1.0)
    commit(run, 1, 0)
    commit(run, 2, 0)
    log(run, 1, 1, loss=3.0, speed=500)
    log(run, 0, 3)  # Replica 1 cuts its round short, and never takes this step.
    commit(run, 4, 0, 1)
    commit(run, 8, 0, 1)
    run.fail(1)
    log(run, 0, 9)
    rows = rows_with(LOSS, run)
    assert rows[1][LOSS] == 2.0
    assert {step: row["fault_tolerance/tokens_per_second"] for step, row in rows.items()} == {
        1: 1500,
        3: 1500,
        9: 1000,
    }
    assert rows[9]["mfu(%)"] == 20


def test_a_commit_at_every_step_adds_a_row_only_with_news(tmp_path):
    run = ScriptedRun(tmp_path).launch()
    for step in range(1, 31):
        if step == 14:
            run.fail(1)
        for replica in run.up if step % 10 == 0 else ():
            log(run, replica, step)
        commit(run, step, *run.up)
    assert list(rows_with("fault_tolerance/participants", run)) == [1, 10, 14, 20, 30]


def test_status_and_the_report_show_the_speed(tmp_path, capsys):
    run = ScriptedRun(tmp_path).launch()
    for replica in run.up:
        log(run, replica, 1)
    run.finish()
    status.main(tmp_path, as_json=True)
    shown = json.loads(capsys.readouterr().out)
    assert (shown["tokens_per_second"], shown["mfu"]) == (2000, pytest.approx(0.4))
    status.main(tmp_path, as_json=False)
    assert "2,000 tokens/s, MFU 40.0%" in capsys.readouterr().out
    page = report.render(summarize(tmp_path), summarize(tmp_path))
    assert all(text in page for text in (">2,000<", ">40.0%<", "baseline 2,000", "Tokens per second by step"))


def test_a_first_step_waits_for_a_replica_that_still_loads_but_not_for_one_that_has_no_host(tmp_path):
    run = ScriptedRun(tmp_path)
    run.emit("job_started", format=1, step=0, num_replicas=3)
    run.up = [0, 1]
    for replica in run.up:
        run.emit("restored", replica=replica, step=0)
        log(run, replica, 1, loss=replica)
    commit(run, 1, 0, 1)
    for replica in run.up:
        log(run, replica, 2, loss=replica)
    assert {step: row[LOSS] for step, row in rows_with(LOSS, run).items()} == {1: 0.5, 2: 0.5}


def test_the_first_step_after_every_replica_has_died_waits_for_one_that_still_loads(tmp_path):
    run = ScriptedRun(tmp_path).launch().round().fail(0).fail(1)
    run.emit("job_restarted", step=0)
    for replica in (0, 1):
        run.emit("replica_ready", replica=replica, attempt=1)
    for replica in (0, 1):
        run.emit("restored", replica=replica, attempt=1, step=0)
        log(run, replica, 1, loss=replica)
    state = JobState()
    for event in run.events:
        state.apply(event)
    assert (state.loss.step, state.loss.loss) == (1, 0.5)
