"""`save`, `rollback` and `stop`, beside each other and beside faults. Every run is held to the six rules."""

import pytest
from msgspec.structs import replace
from simulator import runs
from simulator.checks import Violation
from simulator.scenario import Scenario

from torchtitan_monarch.ft.protocol.roster import commands
from torchtitan_monarch.ft.protocol.roster.requests import Answer, cannot

each_host = pytest.mark.parametrize("host", ["host=controller", "host=torchrun"])


def newest_step(job, epoch=1):
    return max(commit["step"] for commit in job.events("commit", epoch=epoch))


def steps_aside(job):
    return [copy.commit.step for copy in job.world.storage.aside]


@each_host
@pytest.mark.parametrize("gap", [0.01, 0.3, 0.7, 1.5])
def test_a_save_survives_the_rollback_that_follows_it(play, host, gap):
    job = play(host, "save at=20", f"rollback at={20 + gap}")
    assert sorted(job.values("command_ended", "command", "is_done")) == [("rollback", True), ("save", True)]
    assert newest_step(job) in steps_aside(job) + job.values("rolled_back", "step")


@each_host
@pytest.mark.parametrize("gap", [0.01, 1.0, 1.6, 2.0, 3.0])
def test_a_stop_during_a_rollback_leaves_the_run_at_the_target(play, host, gap):
    job = play(host, "reruns=true", "rollback at=20", f"stop_command at={20 + gap}")
    assert job.values("command_ended", "is_done") == [True]
    assert job.values("rolled_back", "step") == [40] and newest_step(job) in steps_aside(job)
    assert set(job.values("restored", "step")) == {0, 40}


def test_a_rollback_changes_nothing_if_the_job_cannot_save(play):
    job = play("fill_storage at=19 seconds=20", "rollback at=20")
    assert job.values("command_ended", "is_done") == [False] and job.is_unharmed


def test_replicas_that_outlive_their_controller_and_a_rollback_set_their_state_aside(play):
    job = play("reruns=true sync_steps=20", "rollback at=20", "kill_roster at=20.2")
    assert job.values("rolled_back", "time")[0] < job.values("checkpoint_set_aside", "time")[0]
    assert newest_step(job) in steps_aside(job)


def test_a_save_is_asked_for_again_if_its_writer_loses_its_seat(play):
    job = play("replicas=3 save_steps=0", "save at=10", "corrupt_commit at=10 slot=0")
    assert job.values("command_ended", "is_done") == [True] and all(job.values("checkpoint", "is_sound"))


def test_a_drain_does_not_stop_the_job_if_the_replica_that_was_to_stay_is_rejected(play):
    job = play("host=torchrun", "drain at=10 slot=1", "huge_update at=11.4 slot=0")
    assert job.result is None


@pytest.mark.parametrize(
    ("last_answer", "complaint"),
    [(Answer(detail="Saved."), "was answered"), (cannot("It is dropped."), "was dropped")],
)
def test_the_checks_catch_a_save_that_is_not_made(monkeypatch, last_answer, complaint):
    on_save = commands.on_save

    def answer_too_soon(s, request, out):
        return (s, last_answer) if request.after else on_save(s, request, out)

    monkeypatch.setattr(commands, "on_save", answer_too_soon)
    with pytest.raises(Violation, match=complaint):
        runs.run(Scenario.parse("sync_steps=20 save_steps=20\nsave at=14"))


def test_the_checks_catch_a_job_that_stops_at_a_step_of_the_rejected_branch(monkeypatch):
    def forget_nothing(s, rollback, out):
        return replace(s, rollback=rollback._replace(is_saving=False))

    monkeypatch.setattr(commands, "go_back", forget_nothing)
    with pytest.raises(Violation, match="says that it stopped"):
        runs.run(Scenario.parse("rollback at=20\nstop at=20 phase=rescuing"))
