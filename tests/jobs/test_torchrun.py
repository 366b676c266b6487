"""Each torchrun is a replica, and there is no controller."""

import contextlib
import json
import shutil
import signal
import socket

import pytest
from audit import audit
from jobs import CLI, TORCHTITAN, assert_loss_fell, torchrun
from lab_network import wait_until
from operating import ENDLESS, ENDLESS_ALONE, command, start_lighthouse, wait_for_work

NO_CONTROLLER = {"enable": False}


def start_replica(job, url, slot, *flags):
    """A replica of one rank needs no torchrun, which saves an import of torch."""
    return job.spawn(
        [*CLI, job.config, f"--fault_tolerance.replica_id={slot}", *flags], TORCHFT_LIGHTHOUSE=url
    )


@pytest.mark.titan03  # TorchTitan 0.4's entry point takes no dotted flags. Its own test is below.
def test_two_torchrun_jobs_survive_a_kill_of_either_and_of_the_lighthouse(new_job, free_address):
    job = new_job(
        gates=[12, 40, 48],
        training={"steps": 80},
        monarch=NO_CONTROLLER,
        fault_tolerance={"min_replica_size": 2},
        checkpoint={"enable": True, "interval": 40},
    )
    address = free_address()
    lighthouse, url = start_lighthouse(job, address)
    words = [*torchrun(1, "--max-restarts=1"), *TORCHTITAN[1:], job.config]
    replicas = [
        job.spawn([*words, f"--fault_tolerance.replica_id={slot}"], TORCHFT_LIGHTHOUSE=url) for slot in (0, 1)
    ]

    job.wait_for("commit", replica=0, step=12)
    job.signal_replica(0)
    job.open_gate(12)
    job.wait_for("commit", replica=0, step=40), job.wait_for("commit", replica=1, step=40)
    lighthouse.kill(), lighthouse.wait()
    lighthouse, _ = start_lighthouse(job, address)
    job.open_gate(40)
    job.wait_for("commit", replica=1, step=48)
    job.signal_replica(1)
    job.open_gate(48)
    assert [replica.wait() for replica in replicas] == [0, 0], job.output
    lighthouse.terminate()
    assert lighthouse.wait() == 0

    commits = audit(job)
    assert commits[-1].keys() == {0, 1} and len({commit[0]["epoch"] for commit in commits}) == 1
    assert_loss_fell(job)
    rejoins = job.events("replica_rejoined", attempt=1)
    assert [(event["replica"], event["donor"]) for event in rejoins] == [(0, 1), (1, 0)]
    assert [event["replica"] for event in job.events("replica_failed")] == [0, 1]
    assert len(job.events("replica_started")) == len(job.events("replica_ready")) == 4
    assert not job.events("restored", attempt=1)
    assert [event["step"] for event in job.events("checkpoint")] == [40, 80]
    assert len(job.events("job_started")) == len(job.events("job_finished", status="completed")) == 1


@contextlib.contextmanager
def host_that_does_not_answer():
    """Yields the address of a listener whose queue is full, so that the kernel ignores every call."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=0)
    with listener, socket.create_connection(listener.getsockname()):
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_a_launch_waits_for_a_host_that_does_not_answer_unless_the_last_job_has_ended(new_job):
    job = new_job(**ENDLESS_ALONE, monarch=NO_CONTROLLER)
    _, url = start_lighthouse(job)
    register = job.run_dir / "replicas"

    def launch():
        attempt = len(job.events("replica_started"))
        return start_replica(job, url, 0), attempt

    def move_to(attempt, address):
        path = register / f"replica-0.{attempt}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"beacon": address}))

    replica, _ = launch()
    job.wait_for("commit")
    command(job, "stop")
    assert replica.wait() == 75, job.output
    with host_that_does_not_answer() as address:
        move_to(0, address)
        (register / "replica-0.0.ended").unlink()  # As if its host had been lost before the job stopped.
        replica, attempt = launch()
        job.wait_for("commit", attempt=attempt)
        assert "does not answer" not in job.output
        replica.kill(), replica.wait()

    with host_that_does_not_answer() as address:
        move_to(attempt, address)
        _, url = start_lighthouse(job)
        replica, _ = launch()
        wait_until(lambda: "replica 0, whose host does not answer" in job.output)
        assert "for up to 900 s" in job.output and len(job.events("restored")) == 2
    job.wait_for("restored", attempt=2)


def test_a_frozen_replica_that_was_replaced_ends_when_it_wakes(new_job):
    job = new_job(**ENDLESS, monarch=NO_CONTROLLER)
    _, url = start_lighthouse(job)
    first, frozen = (start_replica(job, url, slot) for slot in (0, 1))
    wait_for_work(job, [0, 1])
    frozen.send_signal(signal.SIGSTOP)
    job.wait_for("replica_excused", replica=1)
    second = start_replica(job, url, 1)
    job.wait_for("replica_rejoined", replica=1, attempt=1)
    frozen.send_signal(signal.SIGCONT)
    assert frozen.wait() == 1 and "a later attempt has had its slot" in job.output

    wait_for_work(job, [0, 1])
    command(job, "stop")
    assert [first.wait(), second.wait()] == [75, 75], job.output
    assert audit(job)[-1].keys() == {0, 1}


@pytest.mark.titan04
def test_a_replica_under_torchtitan_0_4s_own_entry_point_heals_its_peer(new_job):
    job = new_job(
        gates=[8], training={"steps": 16}, monarch=NO_CONTROLLER, fault_tolerance={"min_replica_size": 2}
    )
    _, url = start_lighthouse(job)
    job.run_dir = job.folder / "elsewhere"
    words = [*torchrun(1), *TORCHTITAN[1:], job.config, "--output-dir", job.run_dir]
    first = job.spawn(words, TORCHFT_LIGHTHOUSE=url)
    second = start_replica(job, url, 1, f"--dump_folder={job.run_dir}")
    job.wait_for("commit", replica=1, step=8)
    said = job.wait_for("fault_cost")
    second.kill(), second.wait()
    job.open_gate(8)
    second = start_replica(job, url, 1, f"--dump_folder={job.run_dir}")
    assert [first.wait(), second.wait()] == [0, 0], job.output
    assert "titan-copies" not in [process.name() for process in job.processes()]
    assert job.events("replica_rejoined", replica=1, attempt=1, donor=0)
    # Both replicas are on one host. The lighthouse says it, and so does the replica that records it.
    assert (said["killed_rank"], said["lost_host"]) == ("replica", "nothing")
    assert job.output.count(said["detail"]) == 2
    assert audit(job)[-1].keys() == {0, 1}


def test_replicas_that_do_not_belong_are_refused_and_a_finished_job_can_run_again(new_job):
    job = new_job(
        gates=[20], is_paced=False, training={"steps": 40}, monarch=NO_CONTROLLER, checkpoint={"enable": True}
    )
    (_, url), (_, other_url) = start_lighthouse(job), start_lighthouse(job)
    first = start_replica(job, url, 0)
    job.wait_for("commit", step=20)

    def refusal(*arguments):
        before = len(job.output)
        assert start_replica(job, *arguments).wait() == 2, job.output
        return job.output[before:]

    assert "under another lighthouse" in refusal(other_url, 1)
    assert "another dump_folder" in refusal(url, 1, f"--dump_folder={job.folder / 'unshared'}")
    said = refusal(
        url, 1, "--fault_tolerance.sync_steps=8", "--optimizer.param_groups.0.optimizer_kwargs.lr=0.1"
    )
    assert (
        "fault_tolerance.sync_steps is 8 here and 20 there" in said and "optimizer_kwargs.lr is 0.1" in said
    )
    second = start_replica(job, url, 1)
    job.wait_for("replica_ready", replica=1)
    job.open_gate(20)
    assert [first.wait(), second.wait()] == [0, 0], job.output
    assert audit(job)[-1][0]["step"] == 40

    shutil.rmtree(job.run_dir / "checkpoint")
    assert start_replica(job, url, 0).wait() == 0, job.output
    assert [event["step"] for event in job.events("job_started")] == [0, 0]
    assert [event["step"] for event in job.events("commit", replica=0)] == [*range(1, 41)] * 2


@pytest.mark.titan03
def test_with_monarch_on_one_process_is_the_controller_and_more_are_refused(new_job):
    job = new_job(training={"steps": 8}, fault_tolerance={"num_replicas": 1})
    job.start(command=[*torchrun(2), *TORCHTITAN[1:]]).finish(1)
    assert "--nproc-per-node 1" in job.output and "--monarch.no-enable" in job.output
    assert not job.events()

    job.start(command=[*torchrun(1), *TORCHTITAN[1:]]).finish()
    assert audit(job)[-1][0]["step"] == 8
