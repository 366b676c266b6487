"""Training through faults on a real GPU, with NCCL or RCCL between replicas. One GPU is enough:

    python -m pytest -v tests/hardware/check_training.py

Its name keeps it out of the ordinary test run.
"""

import copy

import pytest
import torch
from audit import audit
from jobs import SHORT_ROUNDS, assert_loss_fell, assert_same_weights, fault

from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.background import in_background
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.memory.buffers import CHUNK_BYTES, CopyBuffer
from torchtitan_monarch.ft.memory.contents import CopyPlan, list_tensors
from torchtitan_monarch.ft.memory.copying import NOT_FINITE, TORN, DeviceCopy, DeviceRoute
from torchtitan_monarch.ft.memory.lanes import CopyLanes
from torchtitan_monarch.ft.memory.layout import digests_in
from torchtitan_monarch.ft.memory.parts import MemoryFile
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.replica.optimizer_gate import OptimizerGate
from torchtitan_monarch.ft.state.tensors import QueuedWork, SideStream

EXACT_MODE = {"semi_sync_method": "none", "sync_steps": 4}  # Every fourth commit takes digests.
NO_AUTOTUNING = {"deterministic": True, "deterministic_warn_only": True}  # Tuning takes a minute.
ABORT_AND_KILL = [fault("comm_abort", 1, 8, "reduce"), fault("kill", 0, 20)]
CASES = {
    "faults": {
        "faults": [
            fault("comm_abort", 0, 8, "reduce"),
            fault("comm_abort", 1, 17),
            fault("nan", 0, 23),
            fault("bit_flip", 1, 49),
            fault("kill", 0, 80, "reduce"),
            fault("hang", 1, 120, "reduce"),
        ],
        "training": {"steps": 160},
        "fault_tolerance": SHORT_ROUNDS | {"hang_timeout_seconds": 15},
    },
    "per_step": {"fault_tolerance": EXACT_MODE},
    "offload_int8": {
        "fault_tolerance": SHORT_ROUNDS
        | {"enable_host_offload": True, "delta_dtype": "int8", "num_fragments": 2}
    },
    "compile": {"compile": {"enable": True}, "fault_tolerance": SHORT_ROUNDS},
    "cuda_graphs": {"base": {"config": "graphed"}, "fault_tolerance": SHORT_ROUNDS},
    "cuda_graphs_per_step": {"base": {"config": "graphed"}, "fault_tolerance": EXACT_MODE},
    "fsdp": {"monarch": {"procs_per_host": 2}, "dp_degree": 2, "fault_tolerance": SHORT_ROUNDS},
}
OFFLOAD = {"training": {"enable_cpu_offload": True}}
if is_0_4():
    OFFLOAD["debug"] = {"distinct_seed_mesh_axes": ["pp", "dp_shard"]}
    EMA = {"decays": [0.9]}
    EMA_ON_HOST = {"optim": {"ema": EMA | {"offload_to_cpu": True}}}
    GRAPHS = {"base": {"config": "graphed_optimizer"}, "optim": {"ema": EMA}}
    CASES |= {
        "cuda_graphs_optimizer": GRAPHS | {"fault_tolerance": SHORT_ROUNDS},
        "cuda_graphs_optimizer_per_step": GRAPHS | EMA_ON_HOST | {"fault_tolerance": EXACT_MODE},
    }
CASES |= {
    "cpu_offload": OFFLOAD | {"fault_tolerance": SHORT_ROUNDS},
    "cpu_offload_per_step": OFFLOAD | {"fault_tolerance": EXACT_MODE},
    "cpu_offload_fsdp": OFFLOAD | CASES["fsdp"] | {"fault_tolerance": EXACT_MODE},
}


@pytest.mark.parametrize("case", CASES)
def test_a_job_heals_on_the_gpu(new_job, case):
    tables = {"faults": ABORT_AND_KILL, "dp_degree": 1, "training": {}, **CASES[case]}
    faults, dp_degree = tables.pop("faults"), tables.pop("dp_degree")
    tables["training"] = {"seq_len": 128, **tables["training"]}
    tables["debug"] = NO_AUTOTUNING | tables.get("debug", {})
    job = new_job(
        chaos={"enable": True, "faults": faults}, checkpoint={"enable": True, "interval": 40}, **tables
    )
    del job.environment["GPU_PLATFORM"]
    job.start().finish()

    assert job.events("job_started")[0]["platform"] != "cpu"
    commits = audit(job, dp_degree=dp_degree)
    assert_loss_fell(job)
    assert len(job.events("fault_injected")) == len(faults)
    expected = [each["replica"] for each in faults if each["kind"] in ("kill", "hang")]
    assert [event["replica"] for event in job.events("replica_failed")] == expected
    assert job.events("sync_retried", step=8) and not job.events("job_restarted")
    assert commits[-1].keys() == {0, 1}
    assert job.events("checkpoint")[-1]["step"] == commits[-1][0]["step"]
    if case.startswith("cuda_graphs"):
        log = (job.run_dir / job.events("replica_started")[-1]["log"]).read_text()
        assert "Recorded CUDA graph" + (" optimizer" if "optimizer" in case else "") in log


@pytest.mark.titan04
def test_torchtitans_own_llama_recipe_trains_with_its_compiled_regions(new_job):
    job = new_job(
        base={"module": "llama3", "config": "llama3_debugmodel"},
        tokenizer={"type": "bytes"},
        hf_assets_path=".",
        dataloader={"type": "local_text"},
        training={"steps": 30, "seq_len": 256},
        debug=NO_AUTOTUNING,
    )
    del job.environment["GPU_PLATFORM"]
    job.start().finish()
    assert job.events("job_started")[0]["platform"] != "cpu" and not job.events("replica_failed")
    assert_loss_fell(job)


@pytest.mark.parametrize("method", ["diloco", "none"])
def test_sharded_replicas_keep_one_order_of_collectives(new_job, method):
    patches.install()  # On an older torch, TorchTitan does not import without them.
    from order_recipe import check_order

    rounds = SHORT_ROUNDS | {"sync_steps": 6, "sync_delay_steps": 3} if method == "diloco" else EXACT_MODE
    job = new_job(
        base={"module": "order_recipe", "config": "recorded"},
        training={"steps": 48, "seq_len": 128},
        monarch={"procs_per_host": 2},
        fault_tolerance={"semi_sync_method": method, "enable_sharded_overlap": True, **rounds},
        checkpoint={"enable": True, "interval": 12},
        # After a death, each rank of a survivor stops sending its buckets as soon as it hears.
        chaos={"enable": method == "diloco", "faults": [fault("kill", 1, 7)]},
    )
    del job.environment["GPU_PLATFORM"]
    job.start().finish()
    assert job.events("job_started")[0]["platform"] != "cpu"
    assert check_order(job) >= 6 and audit(job, dp_degree=2)[-1].keys() == {0, 1}


ALONE = {"num_replicas": 1}
COPY_CASES = {
    "exact": {"fault_tolerance": ALONE},
    "diloco_offload": {"fault_tolerance": ALONE | SHORT_ROUNDS | {"enable_host_offload": True}},
    "fsdp": {"fault_tolerance": ALONE, "monarch": {"procs_per_host": 2}},
    "cuda_graphs": {"fault_tolerance": ALONE, "base": {"config": "wide_graphed"}},
    "cpu_offload": OFFLOAD | {"fault_tolerance": ALONE},
}
if is_0_4():
    COPY_CASES["cuda_graphs_optimizer"] = EMA_ON_HOST | {
        "fault_tolerance": ALONE,
        "base": {"config": "wide_graphed_optimizer"},
    }


@pytest.mark.parametrize("case", COPY_CASES)
def test_a_lone_replica_goes_on_from_memory_to_the_weights_of_a_run_with_no_kill(new_job, case):
    """Each checkpoint has an urgent copy, and is written from it while the steps go on."""
    tables = {"base": {"config": "wide"}, **COPY_CASES[case], "training": {"steps": 120, "seq_len": 128}}
    tables["training"] |= COPY_CASES[case].get("training", {})
    tables["debug"] = NO_AUTOTUNING | tables.get("debug", {})
    tables["checkpoint"] = {"enable": True, "interval": 100}
    kills = [fault("kill", 0, 35), fault("kill", 0, 80, "copy")]
    calm, struck = new_job(**tables), new_job(chaos={"enable": True, "faults": kills}, **tables)
    for job in (calm, struck):
        del job.environment["GPU_PLATFORM"]
        job.start().finish()
        assert job.events("job_started")[0]["platform"] != "cpu"
        assert not [event for event in job.events() if "left out" in event.get("detail", "")]
        assert not [event for event in job.events("note") if TORN in event["detail"]]

    audit(struck, dp_degree=2 if case == "fsdp" else 1)
    assert [event.get("is_from_memory") for event in struck.events("restored")[1:]] == [True, True]
    for step in (100, 120):
        assert_same_weights(struck.checkpoint(step), calm.checkpoint(step))


@pytest.mark.parametrize("reads_back", [False, True])
@pytest.mark.parametrize("settings", [{}, {"semi_sync_method": "diloco", "enable_host_offload": True}])
def test_a_copy_beside_a_step_has_the_state_from_before_it_or_says_why_not(settings, reads_back):
    device = torch.device("cuda", 0)
    model = torch.nn.Sequential(torch.nn.Linear(8191, 8193), torch.nn.BatchNorm1d(8193)).to(device)
    model.register_buffer("queue", torch.zeros(100_001, device=device))
    optimizer = torch.optim.AdamW(model.parameters())  # It counts its steps on the host.

    def step():
        model.queue += 1
        model(torch.randn(4, 8191, device=device)).square().sum().backward()
        optimizer.step()

    step()
    state = SharedState([model], [optimizer], device, FaultToleranceConfig(**settings))
    live = list_tensors(state)
    plan = CopyPlan.of(state, live)
    file = MemoryFile.create("test")
    file.allocate(0, plan.layout.num_bytes)
    buffer = CopyBuffer(file.map(plan.layout.num_bytes))
    buffer.map_pages()
    assert plan.layout.num_bytes > CHUNK_BYTES and buffer.pin(device) == 0
    route = DeviceRoute(live.flats, plan, buffer)

    class SlowLanes(CopyLanes):
        """They begin so late that the step's work comes first, unless it waits."""

        def send(self, moves, after):
            for stream in self._streams:
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(500_000_000)
            super().send(moves, after)

    lanes = SlowLanes(device)

    def copy_beside(work, at_once=()):
        queued = QueuedWork(device)
        queued.begin()
        moving = DeviceCopy(live.flats, route, lanes, queued, at_once, reads_back=reads_back)
        state.before_change = moving.before_change
        finishing = in_background("copy", lambda: moving.finish(lambda: None, SideStream(device)))
        work()
        return finishing.result()

    def clamp():
        model[0].weight.data.mul_(0.5)

    before = [flat.to("cpu", copy=True) for flat in live.flats]
    digests = {part.name: part.digest() for part in state.parts}
    result = copy_beside(step)
    assert not result.problem and digests.items() <= result.digests.items()
    assert digests_in(buffer.memory, plan.layout) == result.digests
    for flat, (offset, num_bytes, _) in zip(before, plan.layout.extents, strict=True):
        assert torch.equal(buffer.bytes[offset : offset + num_bytes], flat.view(torch.uint8))

    assert copy_beside(clamp).problem == TORN
    assert not copy_beside(clamp, at_once=["weight"]).problem
    lanes.learn(stall_seconds=1.0, bytes_per_second=400e6)  # The weights now go by way of the stash.
    assert not copy_beside(clamp).problem and not copy_beside(step).problem
    optimizer.state[model[0].weight]["exp_avg"][4000, 7] = torch.nan
    assert copy_beside(lambda: None).problem == NOT_FINITE


def test_the_optimizer_runs_behind_its_gate_only_if_the_host_opens_it():
    device = torch.device("cuda", 0)
    model = torch.nn.Linear(64, 64, device=device)
    plain_model = copy.deepcopy(model)
    optimizer, plain = (torch.optim.AdamW(each.parameters(), fused=True) for each in (model, plain_model))
    state = SharedState([model], [optimizer], device, FaultToleranceConfig())
    gate = OptimizerGate(state, [optimizer])
    launches = []

    def step():
        launches[-1] += 1
        optimizer.step()

    for number, is_allowed in enumerate([True, True, False, True]):
        for each in (model, plain_model):
            each.zero_grad()
            each(torch.full((2, 64), number + 1.0, device=device)).square().sum().backward()
        launches.append(0)
        torch.cuda._sleep(2_000_000_000)  # About a second, so that the host is at the gate first.
        with state.inner.framework_step(is_replayed=False):
            gate.step(step, lambda is_allowed=is_allowed: is_allowed)
        if is_allowed:
            plain.step()
        torch.testing.assert_close(model.state_dict(), plain_model.state_dict(), rtol=0, atol=0)
    assert launches[1:] == [1, 1, 1]  # The first step waits for the GPU, as it loads kernels.
