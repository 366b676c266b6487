"""A sync method is one file and one entry in a table. The same job shows our spans in a profile."""

import json
import os
import shutil
from pathlib import Path

import own_loop
import profiled_loop
import torch
import torch.distributed.checkpoint as dcp
from audit import audit_script
from jobs import fault, read_weights
from sign_method import STEP

import torchtitan_monarch

PACKAGE = Path(torchtitan_monarch.__file__).parent


def copy_package_with_entry(folder, entry):
    """Every process of a job imports the table for itself, so the test edits a copy of the source."""
    table = shutil.copytree(PACKAGE, folder / PACKAGE.name) / "config" / "sync_methods.py"
    before, opening, after = table.read_text().partition("SYNC_METHODS = {\n")
    assert opening
    table.write_text(f"{before}{opening}    {entry},\n{after}")


def read_phases(job, kind, *, slots=(0,), attempt=0):
    """The spans of that kind in those replicas' profiles, in the order in which each first began."""
    files = [job.folder / f"spans-{slot}-{attempt}.json" for slot in slots]
    names = dict.fromkeys(name for file in files for name in json.loads(file.read_text()))
    prefix = f"ft::{kind}::"
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def test_a_toy_method_trains_through_a_kill_and_a_profile_names_each_phase(new_job, tmp_path):
    copy_package_with_entry(tmp_path / "source", '"sign": "sign_method:SignDescent"')
    rounds = {"sync_steps": profiled_loop.ROUND_STEPS, "sync_delay_steps": 0, "enable_uneven_rounds": False}
    job = new_job(
        fault_tolerance={"semi_sync_method": "sign", **rounds},
        checkpoint={"interval": profiled_loop.SAVED_STEP},
        chaos={"enable": True, "faults": [fault("kill", 1, 14)]},
    )
    job.environment["PYTHONPATH"] = f"{tmp_path / 'source'}{os.pathsep}{job.environment['PYTHONPATH']}"
    job.launch(profiled_loop.__file__).finish()

    commits = audit_script(job, own_loop.BATCH_SIZE)
    (rejoined,) = job.events("replica_rejoined")
    assert (rejoined["replica"], rejoined["donor"]) == (1, 0) and not job.events("job_restarted")
    last = commits[-1]
    assert last[1]["attempt"] == 1 and last[0]["digest"] == last[1]["digest"] is not None

    # Only the toy's merge leaves each weight a whole number of its steps from the seed, and counts them.
    seed = {name: w.detach() for name, w in own_loop.make_model(0.0).named_parameters() if w.requires_grad}
    checkpoint = job.checkpoint(profiled_loop.NUM_STEPS)
    moves = {f"outer.moves.{name}": torch.empty_like(weight) for name, weight in seed.items()}
    dcp.load(moves, checkpoint_id=checkpoint, no_dist=True)
    final = read_weights(checkpoint)
    for name, weight in seed.items():
        counts = moves[f"outer.moves.{name}"]
        assert torch.equal(counts, counts.round())
        torch.testing.assert_close(final[name], weight + STEP * counts, rtol=0, atol=1e-5)
    # Some weight went the same way at every commit, both before and after the kill.
    assert max(counts.abs().max() for counts in moves.values()) == len(commits)

    phases = read_phases(job, "sync")
    assert "wait" in phases
    in_order = [phase for phase in phases if phase != "wait"]
    assert in_order == ["offer", "check", "quorum", "reduce", "connect", "confirm", "apply", "commit"]

    step = ["wait", "read", "skip_if_idle", "before_last_pass", "reduce", "end", "validate"]
    assert read_phases(job, "step") == step
    save = ["check", "stage", "await_copy", "write", "verify", "await_quorum", "publish", "prune"]
    assert read_phases(job, "save", slots=(0, 1)) == save  # Either replica may be the writer.
    heal = ["fetch", "read_inner_optimizer", "ask_for_ledger", "transfer"]
    healed = read_phases(job, "heal", slots=(1,), attempt=1)
    assert healed[: len(heal)] == heal and "record_checksums" in healed
    assert "read_whole" in healed or {"follow", "verify"} <= set(healed)
