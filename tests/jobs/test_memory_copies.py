"""Jobs in which no replica survives go on from host memory, to the bits of the same job with no fault."""

import json
import os
from pathlib import Path

import everyday_loop
import own_trainer
import pytest
import torch
from audit import audit, audit_script
from jobs import DILOCO, SHORT_LOCAL_SGD_ROUNDS, SHORT_ROUNDS, fault
from safetensors.torch import load_file

from torchtitan_monarch.ft.state.memory_limits import COPY_FILE_PREFIX

ALONE = {"num_replicas": 1}
NO_BACKOFF = {"restart_backoff_seconds": 0.0}
MAX_LOST_STEPS = 5


def chaos(*faults):
    return {"enable": True, "faults": list(faults)}


def final_digest(job):
    return job.events("commit")[-1]["digest"]


def assert_little_was_lost(job, num_restores):
    """Every restore but the first is from memory, and is at most a few steps behind the last commit."""
    last_step, restores = 0, []
    for event in job.events():
        if event["event"] == "commit":
            last_step = event["step"]
        elif event["event"] == "restored" and last_step:
            assert event.get("is_from_memory") and not event.get("remote_bytes"), event
            assert last_step - MAX_LOST_STEPS < event["step"], f"{event} follows step {last_step}"
            restores.append(event)
    assert len(restores) == num_restores
    assert not [event for event in job.events("warning") if "memory cop" in event["detail"]]


def read_buffers(job):
    """The bytes of each buffer that the job's store has, by its path."""
    ranks = {pid for event in job.events("replica_started") for pid in event["pids"]}
    buffers = {}
    for process in job.processes():
        for path in Path(f"/proc/{process.pid}/fd").iterdir() if process.pid not in ranks else ():
            try:
                if COPY_FILE_PREFIX in os.readlink(path):
                    buffers[path] = path.read_bytes()
            except FileNotFoundError:  # The process has closed another file meanwhile.
                continue
    assert len(buffers) == 2
    return buffers


def flip_a_bit(path):
    with path.open("r+b", buffering=0) as file:
        byte = file.read(1)[0]
        file.seek(0)
        file.write(bytes([byte ^ 1]))


def wait_at_gate(job, step):
    job.wait_for("step", step=step)


def test_a_lone_replica_is_killed_again_and_again_and_turns_nan(new_job):
    tables = {"fault_tolerance": ALONE, "training": {"steps": 36}, "monarch": NO_BACKOFF}
    calm = new_job(**tables).start()
    faults = [
        fault("kill", 0, 2),
        fault("kill", 0, 9, "copy"),
        fault("kill", 0, 17, "commit"),
        fault("kill", 0, 14, "restore"),
        # A copy is due at the first commit after each restore, and then at every third.
        fault("nan", 0, 25, "commit"),
    ]
    struck = new_job(chaos=chaos(*faults), **tables).start().finish()

    audit(struck)
    assert len(struck.events("fault_injected")) == len(faults)
    assert_little_was_lost(struck, num_restores=4)
    assert final_digest(struck) == final_digest(calm.finish())


def test_a_flipped_bit_sends_the_job_to_the_older_copy_and_then_to_disk(new_job):
    tables = {
        "fault_tolerance": ALONE | SHORT_ROUNDS,
        "training": {"steps": 32},
        "metrics": {"log_freq": 2},
        "checkpoint": {"enable": True, "interval": 16},
        "monarch": NO_BACKOFF,
    }
    calm = new_job(**tables).start()
    job = new_job(gates=[10, 14, 26], **tables).start()

    wait_at_gate(job, 10)
    before = read_buffers(job)
    job.open_gate(10)
    wait_at_gate(job, 14)
    [newest] = [path for path, values in read_buffers(job).items() if values != before[path]]
    flip_a_bit(newest)
    job.signal_replica(0)
    job.wait_for("replica_failed")
    job.open_gate(14)

    wait_at_gate(job, 26)
    job.wait_for("checkpoint", step=16)
    for path in read_buffers(job):
        flip_a_bit(path)
    job.signal_replica(0)
    job.wait_for("restored", step=16)
    job.open_gate(26)
    job.finish()

    audit(job)
    restores = [(event["step"], event.get("is_from_memory", False)) for event in job.events("restored")]
    assert restores == [(0, False), (8, True), (16, False)]
    assert sum("does not match its digest" in event["detail"] for event in job.events("warning")) == 3
    assert final_digest(job) == final_digest(calm.finish())


def test_two_sharded_replicas_each_lose_a_rank_at_once(new_job):
    tables = {
        "monarch": {"procs_per_host": 2},
        "parallelism": {"data_parallel_shard_degree": 2},
        # A replica that was back first would take the other's rows too, and round their sum otherwise.
        "fault_tolerance": {"min_replica_size": 2},
        "training": {"steps": 14},
        "is_paced": False,
    }
    calm = new_job(**tables).start()
    job = new_job(gates=[9], **tables).start()
    for replica in (0, 1):
        job.wait_for("commit", step=9, replica=replica)
    job.signal_replica(0, rank=0)
    job.signal_replica(1, rank=1)
    job.wait_for("job_restarted")
    job.open_gate(9)
    job.finish()

    audit(job, dp_degree=2)
    assert_little_was_lost(job, num_restores=2)
    assert final_digest(job) == final_digest(calm.finish())


@pytest.mark.titan03
def test_a_pipelined_replica_loses_each_of_its_stages(new_job):
    tables = {
        "base": {"config": "two_layers"},
        "monarch": {"procs_per_host": 2} | NO_BACKOFF,
        "parallelism": {"pipeline_parallel_degree": 2, "pipeline_parallel_microbatch_size": 2},
        "fault_tolerance": ALONE,
        "training": {"steps": 14},
    }
    calm = new_job(**tables).start()
    # Faults take turns at the ranks.
    job = new_job(chaos=chaos(fault("kill", 0, 6), fault("kill", 0, 9, "copy")), **tables).start().finish()

    audit(job)
    assert_little_was_lost(job, num_restores=2)
    assert final_digest(job) == final_digest(calm.finish())


METHODS = {
    "exact": {},
    "diloco": DILOCO | {"sync_steps": 6, "num_fragments": 2, "sync_delay_steps": 1, "outer_lr": 0.7},
    "local_sgd": SHORT_LOCAL_SGD_ROUNDS,
}


@pytest.mark.parametrize("method", METHODS)
def test_a_loop_with_random_numbers_batch_norm_and_a_weight_that_it_unfreezes(new_job, method):
    tables = {"fault_tolerance": ALONE | METHODS[method], "monarch": NO_BACKOFF}
    script = (everyday_loop.__file__, "--workers=1" if method == "local_sgd" else "--scaled")
    calm = new_job(**tables).launch(*script)
    kills = chaos(fault("kill", 0, everyday_loop.UNFREEZING_STEP + 2), fault("kill", 0, 23))
    job = new_job(chaos=kills, **tables).launch(*script).finish()

    audit_script(job, everyday_loop.BATCH_SIZE)
    assert_little_was_lost(job, num_restores=2)
    found, expected = (torch.load(each.folder / "weights.pt") for each in (job, calm.finish()))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


EARLY_STOP = {
    "max_steps": 30,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "metric_for_best_model": "loss",
    "patience": 3,
}
TRAINERS = {
    # The copy of step 8 is taken once the callback has asked for the end, and the last save is struck.
    "exact": (
        {"semi_sync_method": "none", "sync_steps": 1},
        [fault("kill", 0, 6), fault("kill", 0, 8, "save")],
    ),
    # The commit of step 8 has been scored, and is not to be scored again at step 10.
    "diloco": (SHORT_ROUNDS, [fault("kill", 0, 10)]),
}


@pytest.mark.parametrize("method", TRAINERS)
def test_a_trainer_with_dropout_that_stops_early(new_job, method):
    settings, faults = TRAINERS[method]
    tables = {"fault_tolerance": ALONE | settings, "monarch": NO_BACKOFF}
    script = (own_trainer.__file__, json.dumps(EARLY_STOP))
    calm = new_job(**tables).launch(*script)
    job = new_job(chaos=chaos(*faults), **tables).launch(*script).finish()

    audit_script(job, per_pass=1)
    assert_little_was_lost(job, num_restores=len(faults))
    assert job.events("commit")[-1]["step"] < EARLY_STOP["max_steps"]
    found, expected = (load_file(each.folder / "model/model.safetensors") for each in (job, calm.finish()))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
