"""A real job's checkpoints and its spill, which come from its memory copies."""

import os
import signal

import pytest
from audit import audit
from checkpoint_files import bits_of, read_everything
from jobs import SHORT_ROUNDS
from lab_network import wait_until
from safetensors.torch import load_file

from torchtitan_monarch import cli
from torchtitan_monarch.adapters.versions import is_0_4

# On TorchTitan 0.4 the recipe has an EMA. On 0.3 a hook splits a fused weight.
RECIPE = {"module": "checkpoint_recipe", "config": "one_kv_head"}
if is_0_4():
    RECIPE = {"module": "features_recipe", "config": "features"}


@pytest.mark.main
def test_a_sharded_replica_saves_the_same_from_memory_and_its_hosts_spill_at_a_stop(new_job, tmp_path):
    def start(**fault_tolerance):
        return new_job(
            base=RECIPE,
            fault_tolerance={"num_replicas": 1} | SHORT_ROUNDS | fault_tolerance,
            monarch={"hosts_per_replica": 2},
            training={"steps": 12},
            checkpoint={"enable": True, "interval": 4, "keep_latest_k": 0},
            gates=[7, 9],
            gates_replacements=True,
        ).start()

    without = start(enable_memory_copies=False)
    assert "is_from_memory" not in without.wait_for("checkpoint", step=4)
    expected = read_everything(without.checkpoint(4))
    assert any(key.startswith("outer.rank1.local.") for key in expected)
    without.open_gate(7)
    without.open_gate(9)
    without.finish()

    job = start()
    assert job.wait_for("checkpoint", step=4)["is_from_memory"]
    assert read_everything(job.checkpoint(4)) == expected

    # No quorum confirms the draft of step 8, so only the two hosts' stores have that commit.
    job.open_gate(7)
    folder = job.checkpoint(8).parent
    wait_until(lambda: list(folder.glob(".partial-8-*")))
    job.signal_replica(0, rank=1)
    job.wait_for("replica_failed")
    job.process.send_signal(signal.SIGTERM)
    job.finish(75)
    (spilled,) = job.events("checkpoint", is_spill=True)
    assert spilled["path"] == str(job.checkpoint(8)) and sorted(os.listdir(folder)) == ["step-4", "step-8"]
    assert cli.main(["export", str(job.run_dir), str(tmp_path / "out")]) == 0
    exported = load_file(tmp_path / "out" / "model.safetensors")["model.embed_tokens.weight"]
    assert bits_of(exported) == read_everything(without.checkpoint(8))["tok_embeddings.weight"]

    job.open_gate(9)
    job.open_gate("replacement")
    job.start().finish()
    restored = job.events("restored")[-1]
    assert (restored["path"], restored["digest"]) == (
        spilled["path"],
        job.events("commit", step=8)[0]["digest"],
    )
    audit(job, dp_degree=2)
