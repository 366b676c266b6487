"""In real jobs, a copy store outlives a rank, stays out of training's way, and ends with the job."""

import os
import signal

import psutil
import strangers
from copy_stores import holders_of, wait_until
from jobs import CLI, torchrun
from operating import ENDLESS_ALONE, start_lighthouse

# A rank keeps free what it has needed at its peak. This fake peak is more than any host has.
GREEDY = """
from paced_recipe import tiny
from torchtitan_monarch.ft.memory import client, wire

client._measure_footprint = lambda: wire.Footprint(resident_bytes=0, peak_bytes=1 << 50)
"""


def wait_for_copy(job, attempt):
    """Returns the step of a commit that some whole copy has reached."""
    first = job.wait_for("commit", attempt=attempt)["step"]
    return job.wait_for("commit", lambda commit: commit["step"] >= first + 10, attempt=attempt)["step"] - 5


def test_under_torchrun_a_rank_goes_on_from_memory_and_the_store_saves_and_ends_with_its_agent(
    new_job, free_address
):
    job = new_job(**ENDLESS_ALONE, monarch={"enable": False})
    address = free_address()
    lighthouse, url = start_lighthouse(job, address)
    agent = job.spawn([*torchrun(2, "--max-restarts=1"), *CLI[1:], job.config], TORCHFT_LIGHTHOUSE=url)
    copied = wait_for_copy(job, attempt=0)
    (store,) = [process for process in job.processes() if process.name() == "titan-copies"]
    (tcp,), (unix,) = strangers.listeners([store])
    assert strangers.is_gate(tcp)
    assert os.geteuid() != 0 or strangers.try_as_another_user([unix]) == {unix: "refused"}

    # No process is left that knew the job, but the store.
    lighthouse.kill(), lighthouse.wait()
    job.signal_replica(0)
    lighthouse, _ = start_lighthouse(job, address)
    restored = job.wait_for("restored", attempt=1)
    assert restored["is_from_memory"] and restored["step"] >= copied and not job.events("checkpoint")

    # Rank 0 is still alive as it leaves the store, so the roster cannot know yet that the copy is needed.
    copied = wait_for_copy(job, attempt=1)
    job.signal_replica(0, rank=1)
    assert agent.wait() == 1
    wait_until(lambda: [process.pid for process in job.processes()] == [lighthouse.pid])
    (spill,) = job.events("checkpoint")
    assert spill["is_spill"] and spill["step"] >= copied
    assert job.events("commit", attempt=1)[0]["step"] == restored["step"] + 1


def test_a_rank_and_its_controller_are_killed_together_and_the_memory_is_saved_and_freed(new_job):
    job = new_job(**ENDLESS_ALONE, checkpoint={"enable": True, "interval": 50_000}).start()
    copied = wait_for_copy(job, attempt=0)
    job_id = job.events("job_started")[0]["job"]
    assert len(holders_of(job_id, job.processes())) == 2, "the store and the rank"

    job.process.send_signal(signal.SIGSTOP)
    job.signal_replica(0)
    job.process.kill(), job.process.wait()
    wait_until(lambda: not job.processes())
    assert not holders_of(job_id, psutil.process_iter())
    assert max(event["step"] for event in job.events("checkpoint", is_spill=True)) >= copied


def test_with_too_little_memory_a_job_says_so_and_runs_unless_it_demands_copies(new_job):
    job = new_job(base={"module": "greedy"}, training={"steps": 12}, fault_tolerance={"num_replicas": 1})
    (job.folder / "greedy.py").write_text(GREEDY)
    job.start().finish()
    (warning,) = [
        event["detail"] for event in job.events("warning") if "too little memory" in event["detail"]
    ]
    assert "must stay free for training" in warning and "enable_memory_copies = false" in warning
    assert warning in job.output and job.events("commit")[-1]["step"] == 12

    job.start("--fault_tolerance.enable_memory_copies=true", f"--dump_folder={job.folder / 'other'}").finish(
        2
    )
    assert job.output.count("has too little memory for its memory copies") >= 2
