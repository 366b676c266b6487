"""One rank's real state, memory copies and checkpointer, in the test's own process. Its job is a fake."""

import contextlib
import queue
import threading
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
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
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state.cursor import Cursor, Position
from torchtitan_monarch.ft.state.ledger import Ledger, Uncommitted
from torchtitan_monarch.store.settings import CheckpointSettings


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
    def __init__(self, run_dir, host, method="diloco", model=None, **checkpointing):
        torch.manual_seed(0)
        self.model = model or Model()
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0.05)
        self.train()
        settings = FaultToleranceConfig(semi_sync_method=method)
        self.state = SharedState([self.model], [self.optimizer], torch.device("cpu"), settings)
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
        self.model(torch.randn(4, 24).to(self.model.first.weight.dtype)).square().mean().backward()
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
