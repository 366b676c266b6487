"""The default outer rule trains as good a model as plain training does, and release 1's does not.

The replicas share one process, which is a hundred times cheaper than a job. The schedule, the rule and
the outer step are the real ones.
"""

import functools

import torch
from torch import nn

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.diloco import MOMENTUM, DiLoCo, outer_step
from torchtitan_monarch.ft.methods.fragment import Fragment, SpanAverage, slices_of
from torchtitan_monarch.ft.methods.part import MemberShare
from torchtitan_monarch.ft.protocol.ledger import Commit, Member
from torchtitan_monarch.ft.protocol.rules import Rules

STEPS, BATCH, REPLICAS, RATE, WIDTH, CLASSES = 600, 256, 4, 1e-2, 16, 16


def new_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, 48), nn.GELU(), nn.Linear(48, CLASSES)
    )


@functools.cache
def data():
    """Labels that another network gives, so no sample comes twice. The last rows are held out."""
    teacher = new_model(1)
    inputs = torch.randn(STEPS + 32, BATCH, WIDTH)
    with torch.no_grad():
        scores = teacher(3 * inputs)
    return inputs, (scores - scores.mean((0, 1))).argmax(-1)


def loss_of(model, inputs, labels):
    return nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def delta_of(fragment):
    fragment.take_update()
    (span,) = fragment.average_deltas(MemberShare(1.0, 1, None), has_update=True)
    return span.sent


def train(rows, settings=None):
    """Each of `rows` is one replica's part of every batch."""
    (inputs, labels), models = data(), [new_model(0) for _ in rows]
    optimizers = [torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True) for model in models]
    settings = settings or FaultToleranceConfig()
    shape = {
        "num_replicas": len(rows),
        "min_replicas": 1,
        "total_steps": STEPS,
        "schedule": DiLoCo.schedule(settings),
    }
    rules = DiLoCo.adjust_rules(Rules(job="", **shape), settings)
    fragments = [
        Fragment(
            "all",
            slices_of(dict(model.named_parameters())),
            torch.device("cpu"),
            merge=outer_step,
            outer_state_names=[MOMENTUM],
        )
        for model in models
    ]
    commit = Commit(members=tuple(Member(slot, 0) for slot in range(len(rows))))
    for step in range(1, STEPS + 1):
        for model, optimizer, part in zip(models, optimizers, rows, strict=True):
            optimizer.param_groups[0]["lr"] = RATE * min(step / 50, 1, 0.1 + 1.8 * (1 - step / STEPS))
            optimizer.zero_grad()
            loss_of(model, inputs[step, part], labels[step, part]).backward()
            optimizer.step()
        sync = rules.sync_after(commit)
        if step == sync.start:
            deltas = [delta_of(fragment) for fragment in fragments]
        if step == sync.step:
            average, outer = torch.stack(deltas).mean(0), rules.outer_for(commit, sync, len(rows))
            for fragment, delta in zip(fragments, deltas, strict=True):
                fragment.apply([SpanAverage(average, delta)], outer, keep_progress=not sync.is_last)
            commit = Commit(step=step, members=commit.members)
    return loss_of(models[0], inputs[STEPS + 1 :], labels[STEPS + 1 :]).item()


def test_the_default_is_close_to_plain_training_and_beats_one_replica_alone():
    quarters = [slice(number, None, REPLICAS) for number in range(REPLICAS)]
    plain, alone = train([slice(None)]), train(quarters[:1])
    default, fixed = train(quarters), train(quarters, FaultToleranceConfig(outer_lr=0.7))

    def is_good(loss):
        return loss < 1.1 * plain and loss < alone

    assert is_good(default) and not is_good(fixed), (plain, alone, default, fixed)
