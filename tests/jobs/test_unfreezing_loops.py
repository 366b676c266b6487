"""A plain loop that freezes and unfreezes layers, through kills and resumes, beside plain training."""

import copy
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import unfreezing_loop
from audit import lineage
from jobs import SHORT_ROUNDS, fault, read_weights
from unfreezing_loop import BATCH_SIZE, STEPS, Training

from torchtitan_monarch.store.exports import OpenCheckpoint
from torchtitan_monarch.store.folders import inspect
from torchtitan_monarch.store.tensors import BlockReader

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Detected call of `lr_scheduler.step"
)

# The survivor waits for a replacement, which then joins at the very commit that it missed.
BOTH = {"min_replica_size": 2, "enable_uneven_rounds": False, "delta_dtype": "float32"}
DATASET = unfreezing_loop.make_dataset()


def launch(job, steps, *arguments, faults=()):
    job._settings["chaos"] = {"enable": bool(faults), "faults": list(faults)}
    job.launch(unfreezing_loop.__file__, steps, *arguments).finish()
    assert not job.events("state_corrupt") and not job.events("update_rejected")
    assert {event["cause"] for event in job.events("replica_failed")} <= {"signal", "exception"}


def batches_of(event):
    starts = (start for _, first, end in event["data"] for start in range(first, end, BATCH_SIZE))
    return [DATASET[start : start + BATCH_SIZE] for start in starts]


def take_step(training, batches):
    for batch in batches:
        (training.loss(*batch) / len(batches)).backward()
    torch.nn.utils.clip_grad_norm_(training.model.parameters(), 0.2)
    training.optimizer.step()
    training.scheduler.step()
    training.model.zero_grad()


def assert_ends_as(job, step, model):
    found, at_start = read_weights(job.checkpoint(step)), Training().model.state_dict()
    torch.testing.assert_close(found, dict(model.state_dict()), rtol=0, atol=2e-5)
    moved = {name.partition(".")[0] for name in found if (found[name] - at_start[name]).abs().max() > 1e-3}
    assert moved == {*STEPS, "head"} and torch.equal(found["base.weight"], at_start["base.weight"])


def test_sharded_replicas_in_exact_mode_reach_the_weights_of_plain_training(new_job):
    job = new_job(fault_tolerance={"min_replica_size": 2}, monarch={"procs_per_host": 2})
    # One replacement joins in the step that adds a group, and the other when all but one change are past.
    launch(job, 16, faults=[fault("kill", 1, STEPS["added"]), fault("kill", 0, 13)])
    launch(job, 22)
    assert len(job.events("replica_rejoined")) == 2

    plain = Training()
    for step, commit in enumerate(lineage(job.events()), 1):
        plain.change(step)
        take_step(plain, [batch for event in commit.values() for batch in batches_of(event)])
    assert_ends_as(job, 22, plain.model)


class PlainDiLoCo:
    """Two copies of the training, and torch's SGD on their average. The second learns of changes late."""

    def __init__(self):
        self.model = Training().model
        self.replicas = [Training(), Training()]
        self._outer = torch.optim.SGD(self.model.parameters(), lr=0.7, momentum=0.9, nesterov=True)

    def copy_optimizer(self, source, target, names):
        states = self.replicas[source].optimizer.state
        for name in names:
            weights = (self.replicas[slot].weights(name) for slot in (source, target))
            for theirs, own in zip(*weights, strict=True):
                self.replicas[target].optimizer.state[own] = copy.deepcopy(states[theirs])

    def take_round(self, steps, batches):
        """`batches` is by slot, and empty for a replacement."""
        for slot, replica in enumerate(self.replicas):
            for number, step in enumerate(steps):
                if slot == 0:
                    replica.change(step)
                take_step(replica, [batches[slot][number]] if batches[slot] else [])
        for step in steps:
            self.replicas[1].change(step)
        senders = [replica.model for replica, own in zip(self.replicas, batches, strict=True) if own]
        for name, weight in self.model.named_parameters():
            delta = sum(weight.data - each.get_parameter(name).data for each in senders) / len(senders)
            weight.grad = delta if delta.any() else None
        self._outer.step()
        for replica in self.replicas:
            replica.model.load_state_dict(self.model.state_dict())


def test_diloco_syncs_what_one_replica_has_unfrozen_and_the_other_then_trains_it_too(new_job):
    job = new_job(fault_tolerance={**BOTH, **SHORT_ROUNDS, "sync_delay_steps": 0})
    launch(job, 4, "--only-in-slot=0")
    # The first replacement's donor has unfrozen weights that no commit has had yet.
    launch(job, 20, "--only-in-slot=0", faults=[fault("kill", 1, 6), fault("kill", 0, 14)])
    launch(job, 24, "--only-in-slot=0")

    plain = PlainDiLoCo()
    for commit in lineage(job.events()):
        step = commit[0]["step"]
        batches = [batches_of(commit[slot]) for slot in (0, 1)]
        assert [len(each) for each in batches] == {8: [4, 0], 16: [0, 4]}.get(step, [4, 4])
        plain.take_round(range(step - 3, step + 1), batches)
        if step == 8:
            plain.copy_optimizer(0, 1, ["retired", "head"])
        elif step == 16:
            plain.copy_optimizer(1, 0, [*STEPS, "head"])
        elif step in (4, 20):
            writer = json.loads((job.checkpoint(step) / "manifest.json").read_text())["writer"]
            plain.copy_optimizer(writer, 1 - writer, [*STEPS, "head"])
    assert_ends_as(job, 24, plain.model)


def test_sharded_streaming_fragments_go_through_a_rescue(new_job):
    """Both replicas fail while weights are unfrozen that no commit has had.

    Then one adds a group just before it sends its update, and the other while that sync is under way.
    """
    streaming = {"sync_steps": 8, "num_fragments": 2, "sync_delay_steps": 1}
    job = new_job(
        fault_tolerance={**BOTH, **streaming, "semi_sync_method": "local_sgd"},
        monarch={"procs_per_host": 2},
        checkpoint={"interval": 8, "keep_latest_k": 0},
    )
    launch(job, 40, "--lag=1", "--all-fail", faults=[fault("exception", slot, 7) for slot in (0, 1)])

    at_start = Training().model.state_dict()
    with OpenCheckpoint(inspect(job.checkpoint(4), 4)) as pinned:
        rescued = BlockReader(pinned)
        assert torch.equal(rescued.read("held.weight"), at_start["held.weight"])
        assert any(not torch.equal(rescued.read(name), at_start[name]) for name in at_start)
    assert lineage(job.events())[-1].keys() == {0, 1}

    final = read_weights(job.checkpoint(40))
    for name in (*STEPS, "head"):
        assert (final[f"{name}.weight"] - at_start[f"{name}.weight"]).abs().max() > 1e-3, name
    assert torch.equal(final["base.weight"], at_start["base.weight"])
    assert torch.equal(final["retired.weight"], read_weights(job.checkpoint(32))["retired.weight"])
    assert {f"unfrozen {name}.weight" for name in STEPS if name != "retired"} < digests_in(job.checkpoint(40))


def digests_in(checkpoint):
    """The names of the parts whose digests all replicas have compared."""
    dcp.load(record := {"outer.rank0.record": ""}, checkpoint_id=checkpoint, no_dist=True)
    return set(json.loads(record["outer.rank0.record"])["ledger"]["digests"])


FROM_ONE_WEIGHT_TO_ALL = """
import torch
from torchtitan_monarch import loop
model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 1)).requires_grad_(False)
model[1].bias.requires_grad_(True)
optimizer = torch.optim.AdamW(model.parameters())
run = loop.Run(model, optimizer, torch.utils.data.DataLoader(torch.randn(8, 512), 2), steps=16)
for batch in run:
    model[0].requires_grad_(run.step >= 9)
    if run.step == 14:
        optimizer = torch.optim.AdamW(model.parameters())
    if run.backward(model(batch).mean()):
        optimizer.step()
"""


@pytest.mark.parametrize(("method", "status"), [("diloco", 0), ("none", 2)])
def test_a_far_larger_update_is_no_outlier_and_exact_mode_refuses_a_new_optimizer(new_job, method, status):
    # The larger update must come in a round of its own, after rounds that have set the usual norm.
    job = new_job(fault_tolerance={"semi_sync_method": method, "num_replicas": 1, "sync_steps": 4})
    (job.folder / "script.py").write_text(FROM_ONE_WEIGHT_TO_ALL)
    job.launch("script.py").finish(status)
    assert not job.events("update_rejected") and job.events("commit", step=12)
    assert ("new optimizer in mid-run" in job.output) == (method == "none")
