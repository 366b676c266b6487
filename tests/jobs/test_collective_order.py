"""All ranks of a sharded replica issue their collectives in one order, or NCCL and RCCL could deadlock."""

from audit import audit
from jobs import SHORT_ROUNDS, fault
from order_recipe import check_order


def test_the_order_is_the_same_through_syncs_a_heal_saves_and_a_large_jobs_stop_and_resume(new_job):
    job = new_job(
        base={"module": "order_recipe", "config": "recorded"},
        gates=[36],
        training={"steps": 48},
        monarch={"procs_per_host": 2},
        fault_tolerance=SHORT_ROUNDS | {"sync_steps": 6, "sync_delay_steps": 3},
        checkpoint={"enable": True, "interval": 12},
        validator={"enable": True, "freq": 10, "steps": 1},
        chaos={"enable": True, "faults": [fault("kill", 1, 7)]},
    )
    job.start().stop_at_gate(36).start("--chaos.no-enable").finish()

    assert job.events("replica_rejoined") and len(job.events("checkpoint")) >= 4
    assert check_order(job) >= 6
    assert audit(job, dp_degree=2)[-1].keys() == {0, 1}
    reader, other = sorted(job.events("restored")[-2:], key=lambda event: event["replica"])
    assert other["is_from_peers"] and "is_from_peers" not in reader
    assert reader["digest"] == job.events("commit", step=reader["step"])[0]["digest"]
    sizes = [sum(file.stat().st_size for file in job.checkpoint(48).glob(f"*slot{n}*")) for n in (0, 1)]
    assert min(sizes) > 0.6 * max(sizes) and not list(job.checkpoint(48).glob("*rest*"))
    assert not list(job.checkpoint(48).parent.glob(".partial*"))
    assert (reader["path"], reader["digest"]) == (other["path"], other["digest"])
