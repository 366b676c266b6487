"""One rank's real state, memory copies and checkpointer, in the test's own process. Its job is a fake."""

import contextlib
import queue
import shutil
import threading
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from checkpoint_files import bits_of, read_everything
from copy_stores import FakeRoster, StoreHost, wait_until

from torchtitan_monarch.adapters.pytorch.adapter import ScriptAdapter
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.checkpoint.checkpointer import Checkpointer
from torchtitan_monarch.ft.memory import client
from torchtitan_monarch.ft.memory.spill import SealedPart
from torchtitan_monarch.ft.memory.taking import CopyTaker
from torchtitan_monarch.ft.memory.wire import Footprint
from torchtitan_monarch.ft.methods.part import MemberShare
from torchtitan_monarch.ft.methods.shared_state import SharedState, with_digests
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex
from torchtitan_monarch.ft.protocol.outer_rule import FIXED_DEFAULTS
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state.cursor import Cursor, Position
from torchtitan_monarch.ft.state.ledger import Ledger, Uncommitted
from torchtitan_monarch.store.settings import CheckpointSettings

VARIANTS = ["plain", "bfloat16", "unfrozen", "hooks"]


class Model(torch.nn.Module):
    """It has tied weights, a frozen layer, buffers that training changes, and a constant mask."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(24, 40)
        self.norm = torch.nn.BatchNorm1d(40)
        self.frozen = torch.nn.Linear(40, 24).requires_grad_(False)
        self.tied = torch.nn.Linear(24, 40)
        self.tied.weight = self.first.weight
        self.register_buffer("mask", torch.full((3,), -torch.inf))

    def forward(self, inputs):
        return self.tied(self.frozen(self.norm(self.first(inputs))))


class FakeTrainer(ScriptAdapter):
    """A script's own keys, with no data and no schedule."""

    known_model = None

    def __init__(self, model, optimizer, checkpointing):
        self._model = model
        self.optimizers = [optimizer]
        self.checkpointing = checkpointing

    def cursor(self):
        return Cursor(Position(), {}, {})


class SavingRank:
    def __init__(self, run_dir, host, method="diloco", model=None, *, offloads=None, **checkpointing):
        torch.manual_seed(0)
        self.model = model or Model()
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0.05)
        self.train()
        settings = FaultToleranceConfig(semi_sync_method=method, enable_host_offload=offloads)
        self.state = SharedState([self.model], [self.optimizer], self.model.mask.device, settings)
        self.config = CheckpointSettings(
            run_dir=str(run_dir), folder="checkpoint", is_enabled=True, is_load_only=False, interval=1,
            saves_first_commit=False, num_kept=0, load_step=None, excluded=(), **checkpointing,
        )  # fmt: skip
        self.folder = run_dir / "checkpoint"
        self.events = []
        self._host = host
        self._answers = queue.Queue()
        self._ranks = Ranks()
        data_spec = SimpleNamespace(is_indexed=False, pass_tokens=1, batches_per_pass=1)
        job = SimpleNamespace(
            rules=SimpleNamespace(job="job", data_spec=data_spec),
            link=SimpleNamespace(emit=self.events.append),
            fault_point=lambda phase, step: None,
        )
        progress = SimpleNamespace(slot=0, uncommitted=lambda: Uncommitted(b"cursor", [0], [0.0], 1))
        trainer = FakeTrainer(self.model, self.optimizer, self.config)
        self.checkpointer = Checkpointer(
            job, trainer, self.state, progress, settings, self._answers.put, threading.Lock(), None
        )
        self._client = host.attach().client
        self.taker = CopyTaker(job, self._client, self.state, progress, self._ranks)
        self.taker.start(self.checkpointer.plan_spill, is_required=True)

    def train(self):
        self.model(torch.randn(4, 24).to(self.model.first.weight)).square().mean().backward()
        self.optimizer.step()
        self.model.zero_grad()

    def commit(self, step):
        """Take a memory copy of a new commit. In rounds the replica is a step beyond that commit."""
        self.taker.agree([self.taker.status(step)])
        self.train()
        for fragment in self.state.anchored:
            fragment.take_update()
            average = fragment.reduce(MemberShare(1.0, 1, lambda tensor: None), has_update=True)
            average.apply(FIXED_DEFAULTS, keep_progress=False)
        if self.state.method.private_state:
            self.train()
        ledger = Ledger(Commit(commit_index=CommitIndex(1, step), step=step))
        self.state.adopt_ledger(with_digests(ledger, self.state.parts, self._ranks))
        self.taker.take(self.state.ledger.commit, is_urgent=True)

    def begin_save(self, *, from_copy=True):
        commit = self.state.ledger.commit
        self.checkpointer.snapshot(commit, self.taker.hold if from_copy else lambda: None)
        self.checkpointer.decide(True)

    def await_save(self):
        """Return `Published` or `SaveFailed`."""
        answer = self._answers.get()
        self.checkpointer.close()
        return answer

    def sealed_part(self):
        """Return the store's part of the present commit, once the store has it."""

        def find():
            held = self._host.server.store.buffers.sealed(is_own=True)
            return [each for each in held if each.part.name.step == self.state.ledger.commit.step]

        wait_until(find)
        (held,) = find()
        return SealedPart(held.part, held.description, held.memory)

    def flip_a_bit_in_copy(self):
        view = self.taker._last.host_view(self.optimizer.state[self.model.first.weight]["exp_avg"])
        view.view(-1).view(torch.uint8)[4] ^= 1


@contextlib.contextmanager
def saving_ranks(tmp_path):
    """Yield a function that makes a `SavingRank`, each with a real store of its own."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        # This process's own peak is no rank's. Nothing is to time out because the machine is busy.
        stack.enter_context(mock.patch.object(client, "ANSWER_SECONDS", 60.0))
        stack.enter_context(mock.patch.object(client, "_measure_footprint", lambda: Footprint(0, 0)))
        roster = stack.enter_context(contextlib.closing(FakeRoster()))

        def make(*arguments, **keywords):
            host = StoreHost(roster, f"host{len(roster.reports)}")
            stack.callback(host.server.close)
            return SavingRank(tmp_path, host, *arguments, **keywords)

        yield make


def quantize(linear):
    """Wrap the weight as TorchTitan 0.4's MXFP8 and NVFP4 layers do."""
    from torchtitan.quantization._fsdp_tensor import _ShardedFSDPTensor

    linear.weight = torch.nn.Parameter(_ShardedFSDPTensor(linear.weight.data))


def split_on_save(module, state_dict, prefix, metadata):
    """Puts a view and a new tensor in place of a weight, and derives a third from a weight that stays."""
    weight = state_dict.pop(f"{prefix}weight")
    state_dict[f"{prefix}top.weight"] = weight[8:]
    state_dict[f"{prefix}left.weight"] = weight[:, :5].contiguous()
    state_dict[f"{prefix}peak"] = state_dict[f"{prefix}bias"].abs().max()


def save(rank, *, from_copy):
    rank.begin_save(from_copy=from_copy)
    assert isinstance(rank.await_save(), ev.Published), rank.events
    assert rank.events[-1].is_from_memory == from_copy and rank.events[-1].blocked_seconds > 0
    stored = read_everything(rank.events[-1].path)
    shutil.rmtree(rank.events[-1].path)
    return stored


def expected_tensors(rank):
    """What a checkpoint is to hold, by putting the anchors into the model."""
    state = rank.state
    with state.global_weights():
        expected = {key: bits_of(value) for key, value in rank.model.state_dict().items()}
    for name, weight in rank.model.named_parameters():
        for kind, moment in rank.optimizer.state.get(weight, {}).items():
            expected[f"optimizer.state.{name}.{kind}"] = bits_of(moment)
    outer = {}
    for key, piece, live in state.method.stored_slices():
        piece.within(outer.setdefault(key, piece.empty_weight_on_host())).copy_(live)
    for piece, anchor, _ in (view for part in state.anchored for view in part.views()):
        if not torch.equal(piece.weights, anchor.to(piece.weights)):
            outer[f"outer.rank0.local.{piece.name}"] = piece.weights
    return expected | {key: bits_of(value) for key, value in outer.items()}


def check_same_with_and_without_copy(new_rank, method, variant, device="cpu", offloads=None):
    model = Model().to(device, torch.bfloat16 if variant == "bfloat16" else torch.float32)
    if variant == "hooks":
        model.first.register_state_dict_post_hook(split_on_save)
    if variant == "quantized":
        quantize(model.first)
        quantize(model.tied)  # The two parameters then share only their memory.
    rank = new_rank(method, model, offloads=offloads)
    if variant == "unfrozen":
        rank.optimizer.add_param_group({"params": model.frozen.requires_grad_(True).parameters()})
    rank.commit(1)
    own_weights = [bits_of(weight) for weight in model.parameters()]

    from_copy = save(rank, from_copy=True)
    assert from_copy == save(rank, from_copy=False)
    assert {key: value for key, value in from_copy.items() if isinstance(value, tuple)} == expected_tensors(
        rank
    )
    assert any(key.startswith("outer.rank0.local.") for key in from_copy) == (method != "none")
    assert [bits_of(weight) for weight in model.parameters()] == own_weights
