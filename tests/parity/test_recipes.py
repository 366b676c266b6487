"""Two replicas with the default settings train as two ranks of plain, replicated data parallelism do.

Each recipe has several features. A failure names the first logged number that differs, or else the tensors.
"""

import json

import pytest
from audit import lineage
from jobs import SHORT_ROUNDS, fault, read_weights

from torchtitan_monarch.observe.facts import Loss
from torchtitan_monarch.observe.job_metrics import HELD_OUT_LOSS, LOSS, TOKENS_SEEN
from torchtitan_monarch.observe.state import JobState

STEPS = 16
WEIGHT_TOLERANCE = 1e-5
LOGGED_TOLERANCE = 1e-5

OFF = {"monarch": {"enable": False}, "fault_tolerance": {"enable": False}}
# The survivor has run its passes by then, so it must forget what they have counted.
KILL = {"enable": True, "faults": [fault("kill", 1, 4, "reduce")]}


def train_both(new_job, module, config, *, passes=1, **ours):
    """Return the plain run and the job."""
    tables = {
        "base": {"module": module, "config": config},
        "training": {"steps": STEPS, "global_batch_size": 4 * passes},
        "checkpoint": {"enable": True, "interval": 1000},
    }
    plain = new_job(**tables, **OFF, parallelism={"data_parallel_replicate_degree": 2})
    plain.start_stock(num_ranks=2).finish()
    return plain, new_job(**tables, **ours).start().finish()


def logged_by(plain, tag):
    rows = map(json.loads, (plain.run_dir / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[tag] for row in rows if tag in row}


def shown_by(job):
    """Yield each step, tag and value of the job's dashboards, and the held-out loss of every replica."""
    state = JobState(with_scalars=True)
    facts = [fact for event in job.events() for fact in state.apply(event)] + state.flush()
    for fact in facts:
        if isinstance(fact, Loss) and not fact.held_out:
            numbers = fact.scalars | {LOSS: fact.loss, "grad_norm": fact.grad_norm}
            yield from ((fact.step, tag, value) for tag, value in numbers.items())
    yield from ((event["step"], HELD_OUT_LOSS, event["loss"]) for event in job.events("validation"))


def assert_logs_match(plain, job, *more_tags):
    """The job must show plain's numbers, and none of plain's may be missing."""
    tags = (LOSS, "loss_metrics/global_max_loss", "grad_norm", TOKENS_SEEN, HELD_OUT_LOSS, *more_tags)
    expected = {tag: logged_by(plain, tag) for tag in tags}
    shown = sorted((step, tag, value) for step, tag, value in shown_by(job) if tag in tags)
    alone = {event["step"] for event in job.events("commit") if sum(event["participant_steps"]) == 1}
    for step, tag, value in shown:
        if step in alone and tag.endswith("max_loss"):  # It is the greatest of the ranks that there are.
            continue
        assert value == pytest.approx(expected[tag].get(step), rel=LOGGED_TOLERANCE), f"{tag} at step {step}"
    wanted = {(step, tag) for tag, by_step in expected.items() for step in by_step}
    assert wanted == {(step, tag) for step, tag, _ in shown}
    assert min(expected["grad_norm"].values()) > 0.1, "every step must be clipped"


def assert_tensors_match(plain, job):
    """Return the job's weights and buffers."""
    expected, found = read_weights(plain.checkpoint(STEPS)), read_weights(job.checkpoint(STEPS))
    assert found.keys() == expected.keys()
    errors = {name: float((found[name] - expected[name]).abs().max()) for name in expected}
    assert {name: error for name, error in errors.items() if not error <= WEIGHT_TOLERANCE} == {}
    return found


def assert_healed_and_trained_on(job):
    assert lineage(job.events())[-1].keys() == {0, 1}  # It also fails if replicas' digests differ.
    (failed,) = job.events("replica_failed")
    (rejoined,) = job.events("replica_rejoined")
    assert failed["replica"] == rejoined["replica"] == 1
    assert job.events("step", replica=1, attempt=rejoined["attempt"]) and not job.events("state_corrupt")


def biases_in(tensors):
    return [tensor for name, tensor in tensors.items() if "expert_bias" in name]


def assert_hooks_have_acted(tensors):
    (bias,) = biases_in(tensors)
    assert bias.abs().max() > 0.001
    assert tensors["layers.0.attention.wq.weight"].std() < 1.35, "QK-clip must have scaled the queries down"


@pytest.mark.main
def test_accumulation_masks_unused_weights_one_norm_and_a_kill_in_a_validation(new_job):
    plain, job = train_both(new_job, "parity_recipe", "dense", passes=2)
    assert all(path.stat().st_size for path in job.run_dir.glob("replicas/*/structured_logs/*"))
    assert len(list(job.run_dir.glob("replicas/*/structured_logs/*"))) >= 2
    assert_healed_and_trained_on(job)
    assert_logs_match(plain, job)
    assert_tensors_match(plain, job)


@pytest.mark.titan04
def test_mtp_and_the_experts_losses_and_biases_through_a_kill(new_job):
    plain, job = train_both(new_job, "parity_experts", "deepseek", chaos=KILL)
    assert_healed_and_trained_on(job)
    assert_logs_match(plain, job, "microbatch_wise_load_balance_loss/mean")
    biases = biases_in(assert_tensors_match(plain, job))
    assert len(biases) == 3 and all(bias.abs().max() > 0.005 for bias in biases)


@pytest.mark.titan04
def test_muon_qk_clip_and_quantile_balancing_through_a_kill(new_job):
    plain, job = train_both(new_job, "parity_experts", "kimi", chaos=KILL)
    assert_healed_and_trained_on(job)
    assert_logs_match(plain, job)
    assert_hooks_have_acted(assert_tensors_match(plain, job))


@pytest.mark.titan04
def test_the_batch_wise_balance_loss(new_job):
    plain, job = train_both(new_job, "parity_experts", "qwen", passes=2)
    assert len([note for note in job.events("note") if "batch-wise" in note["detail"]]) == 1
    assert_logs_match(plain, job, "batch_wise_load_balance_loss/mean")
    assert_tensors_match(plain, job)


@pytest.mark.titan04
def test_under_diloco_the_hooks_act_in_each_replica_and_their_state_is_healed(new_job):
    """Replica 1 also has a step with no label."""
    job = new_job(
        base={"module": "parity_experts", "config": "kimi"},
        training={"steps": STEPS},
        checkpoint={"enable": True, "interval": 1000},
        fault_tolerance=SHORT_ROUNDS,
        chaos={"enable": True, "faults": [fault("kill", 1, 6)]},
    )
    assert_healed_and_trained_on(job.start().finish())
    first, second = job.events("validation", step=STEPS)
    assert first["loss"] == second["loss"] < job.events("validation", step=1)[0]["loss"]
    assert_hooks_have_acted(read_weights(job.checkpoint(STEPS)))
