"""The dashboards, the EMA and CUDA graphs, against plain data parallelism. The graphs are fakes."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from audit import lineage
from jobs import SHORT_ROUNDS, assert_same_weights, fault, read_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchtitan_monarch.observe.status import snapshot
from torchtitan_monarch.observe.summary import summarize
from torchtitan_monarch.store.tensors import is_weight

pytestmark = pytest.mark.titan04

LOSS = "loss_metrics/global_avg_loss"
MAX_LOSS = "loss_metrics/global_max_loss"
MEASURED = ("throughput", "tflops", "memory/", "time_metrics/")
STEPS = 20
COMMON = {
    "base": {"module": "features_recipe", "config": "features"},
    "training": {"steps": STEPS},
    "metrics": {"enable_tensorboard": True, "log_freq": 2},
    "validator": {"enable": True, "freq": 8, "steps": 2},
    "checkpoint": {"enable": True, "interval": 1000},
}
KILL = {"enable": True, "faults": [fault("kill", 1, 5)]}


def read_board(job):
    (folder,) = (job.run_dir / "tb").iterdir()
    board = EventAccumulator(str(folder)).Reload()
    return {tag: {point.step: point.value for point in board.Scalars(tag)} for tag in board.Tags()["scalars"]}


def read_ema(checkpoint):
    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    ema = {key: torch.empty(entry.size) for key, entry in stored.items() if key.startswith("ema.")}
    dcp.load(ema, checkpoint_id=checkpoint, no_dist=True)
    assert ema and not any(map(is_weight, ema))
    return ema


def lag_of_ema(checkpoint):
    name = "lm_head.weight"
    average = read_ema(checkpoint)[f"ema.state.{name}.ema_params.decay_0p8"]
    return (read_weights(checkpoint)[name] - average).norm()


def assert_graphs_came_first(job):
    for started in job.events("replica_started"):
        log = (job.run_dir / started["log"]).read_text()
        assert log.index("Recorded CUDA graph optimizer") < log.index("Training starts at step")


def test_every_scalar_the_ema_and_graphs_are_plains_through_a_kill_and_a_resume(new_job):
    off = {"monarch": {"enable": False}, "fault_tolerance": {"enable": False}}
    plain = new_job(**COMMON, **off, parallelism={"data_parallel_replicate_degree": 2})
    expected = read_board(plain.start_stock(num_ranks=2).finish())
    plain_ema = read_ema(plain.checkpoint(STEPS))
    assert {LOSS, "validation_metrics/loss", "lr/AdamW", "recipe/twice", "recipe/apart"} <= expected.keys()

    exact = new_job(**COMMON, chaos=KILL, gates=[14]).start().stop_at_gate(14)
    exact.start("--chaos.no-enable").finish()
    assert exact.events("replica_rejoined") and lineage(exact.events())[-1].keys() == {0, 1}
    assert_graphs_came_first(exact)
    assert_same_weights(exact.checkpoint(STEPS), plain.checkpoint(STEPS), tolerance=1e-4)
    torch.testing.assert_close(read_ema(exact.checkpoint(STEPS)), plain_ema, rtol=0, atol=1e-4)

    board = read_board(exact)
    for tag, points in expected.items():
        # A job that is stopping or has ended does not validate.
        assert board[tag].keys() <= points.keys() and points.keys() - board[tag].keys() <= {16}, tag
        if tag == MAX_LOSS:  # While a replica is away, the other's loss covers both shares.
            assert all(board[tag][step] == pytest.approx(points[step], rel=1e-4) for step in (1, 2))
        elif any(part in tag for part in MEASURED):
            assert all(value >= 0 or "num_" in tag for value in board[tag].values()), tag
        else:
            assert board[tag] == pytest.approx({step: points[step] for step in board[tag]}, rel=1e-4), tag
    first, second = exact.events("step", step=1)
    assert first["loss_tokens"] != second["loss_tokens"]
    for event in exact.events("step"):
        assert event["loss"] == pytest.approx(expected[LOSS][event["step"]], rel=1e-4)
    speed = snapshot(summarize(exact.run_dir))["tokens_per_second"]
    assert speed == pytest.approx(2 * board["throughput(tps)"][STEPS]) and speed > 0

    averaging = SHORT_ROUNDS | {"outer_lr": 1.0, "outer_momentum": 0.0}  # It moves about as plain does.
    rounds = new_job(**COMMON, chaos=KILL, fault_tolerance=averaging).start().finish()
    assert_graphs_came_first(rounds)
    board = read_board(rounds)
    assert expected.keys() <= board.keys()
    for tag in (LOSS, MAX_LOSS, "n_tokens_seen"):  # The first step has plain's weights and data.
        assert board[tag][1] == pytest.approx(expected[tag][1], rel=1e-6), tag
    assert board["n_tokens_seen"][4] == expected["n_tokens_seen"][4]
    assert 0.5 < lag_of_ema(rounds.checkpoint(STEPS)) / lag_of_ema(plain.checkpoint(STEPS)) < 2
