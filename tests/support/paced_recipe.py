"""A user's own recipe and trainer, for tests whose outcome must not depend on the machine's speed.

A tiny model would finish before a replacement had imported torch. So once this trainer has committed
without a replica, it waits until the replacement is built and has voted. A heal may need further commits, so
it then steps ever more slowly until the replica is back. The protocol does none of this waiting.
"""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from either_release import Trainer, set_batch, use_model
from torch.nn.attention.flex_attention import create_block_mask
from votes import is_in_next_quorum, mark_first_vote

from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.patches import cpu_attention
from torchtitan_monarch.adapters.titan.upstream import derive
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.ft.replica.group import ReplicaGroup
from torchtitan_monarch.observe.events import read_events
from torchtitan_monarch.recipes.quickstart import quickstart


def awaited_slots(run_dir, num_replicas, needs_vote):
    """Slots whose replica is not built yet, or has not voted yet, other than those that are not coming."""
    events = list(read_events(run_dir))
    unbuilt, expected = set(range(num_replicas)), set(range(num_replicas))
    for event in events:
        if event["event"] == "replica_ready":
            unbuilt.discard(event["replica"])
        elif event["event"] in ("replica_failed", "replica_started"):
            unbuilt.add(event["replica"])
            expected.add(event["replica"])
        elif event["event"] in ("replica_given_up", "replica_left"):
            expected.discard(event["replica"])
        elif event["event"] == "stop_requested":
            expected.clear()
    return {
        slot
        for slot in expected
        if slot in unbuilt or (needs_vote and not is_in_next_quorum(run_dir, events, slot))
    }


def has_event(run_dir, name):
    return any(event["event"] == name for event in read_events(run_dir))


class PacedTrainer(Trainer):
    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        is_paced: bool = True

        gates: tuple[int, ...] = ()
        """After each of these steps, wait until the test makes the file RUN_DIR/gate-STEP."""

        gates_replacements: bool = False
        """A replacement is not ready until the test makes the file RUN_DIR/gate-replacement."""

        crashing_slot: int = -1
        """This slot raises in every step from `crash_step` on. -2 is every slot."""

        crash_step: int = 0

        bad_batch: int = -1
        """Slot 1 raises on this batch of its shard."""

        deadly_batch: int = -1
        """Whoever trains on this batch of shard 1 segfaults."""

        nan_batch: int = -1
        """Whoever trains on this batch of shard 1 gets gradients that are not finite."""

        broken_attempt: int = -1
        """Every all-reduce of this attempt at slot 1 raises, from `crash_step` on."""

        step_seconds: float = 0.0
        """Added to each step, so that its time depends little on the machine's load."""

        commits_during_fetch: int = 0
        """A joiner's transfer stalls after its first chunk until the others have committed this often."""

    steps_short_handed = 0

    def train(self):
        if self.config.gates_replacements and has_event(self.run_dir, "replica_failed"):
            self._wait_at_gate("replacement")
        if self.config.commits_during_fetch:
            self._stall_transfers()
        if max(self.config.deadly_batch, self.config.nan_batch) >= 0:
            self._poison_batches()
        if self.config.is_paced and hasattr(self, "run_dir"):  # A plain run has no votes.
            mark_first_vote(self.run_dir)
        super().train()

    def should_continue_training(self):
        if (replica := getattr(self, "replica", None)) and replica.ending is None:
            self._rank_context.link.report_activity("wait", self.step)
            if self.step in self.config.gates:
                self._wait_at_gate(self.step)
            if (
                self.config.is_paced
                and not replica.is_following
                and replica.state.ledger.commit.commit_index.index
            ):
                self._wait_for_replacements(replica.state.ledger.commit.members)
        return super().should_continue_training()

    def train_step(self, data_iterator):
        replica = getattr(self, "replica", None)
        if (
            replica
            and self.config.crashing_slot in (replica.slot, -2)
            and self.step >= self.config.crash_step
        ):
            raise ZeroDivisionError("the recipe's own bug")
        if replica and replica.slot == 1:
            self._misbehave(replica)
        time.sleep(self.config.step_seconds)
        super().train_step(data_iterator)

    def _wait_at_gate(self, name):
        while not Path(self.run_dir, f"gate-{name}").exists():
            time.sleep(0.02)

    def _misbehave(self, replica):
        if self.dataloader.position.batches == self.config.bad_batch:
            raise ValueError("a sample that the recipe cannot handle")
        if (
            self._rank_context.link.member.attempt == self.config.broken_attempt
            and self.step >= self.config.crash_step
        ):

            def begin_all_reduce(group, tensor, op="sum"):
                raise RuntimeError("unhandled system error")

            ReplicaGroup.begin_all_reduce = begin_all_reduce

    def _poison_batches(self):
        def is_training_on(batch):
            replica = getattr(self, "replica", None)
            return replica and any(
                span.shard == 1 and span.start <= batch < span.end for span in replica._feed.at_stake
            )

        def poison(module, inputs, output):
            if is_training_on(self.config.deadly_batch):
                os.kill(os.getpid(), signal.SIGSEGV)
            if is_training_on(self.config.nan_batch):
                output.register_hook(lambda gradient: gradient * float("nan"))

        self.model_parts[0].tok_embeddings.register_forward_hook(poison)

    def _stall_transfers(self):
        fault_point, goal = self._rank_context.fault_point, []

        def count_commits():
            return sum(event["event"] == "commit" for event in read_events(self.run_dir))

        def slow_fault_point(phase, step):
            if phase == "heal":
                goal.append(count_commits() + self.config.commits_during_fetch)
                while count_commits() < goal[0]:
                    time.sleep(0.05)
            fault_point(phase, step)

        self._rank_context.fault_point = slow_fault_point

    def _wait_for_replacements(self, participants):
        num_replicas = self._settings.num_replicas
        if len(participants) == num_replicas or has_event(self.run_dir, "replica_given_up"):
            self.steps_short_handed = 0
            return
        # A joiner cannot fetch, and so cannot vote, from a donor that stands still in the middle of a sync.
        can_fetch = not self.replica.has_offered and not self.config.commits_during_fetch
        while awaited_slots(self.run_dir, num_replicas, needs_vote=can_fetch):
            time.sleep(0.1)
        self.steps_short_handed += 1
        time.sleep(0.05 * self.steps_short_handed)


def _paced(flavor):
    config = derive(quickstart(), PacedTrainer.Config)
    use_model(config, flavor)
    set_batch(config, num_rows=4, seq_len=32)
    config.training.disable_cuda_graphs = True
    config.metrics.log_freq = 10
    return config


def tiny():
    """With one rank on the CPU it is a plain module, as FSDP would add half to a step's time."""
    config = sharded()
    if is_0_4():
        config.skips_lone_fsdp = True
    else:
        config.model_spec.parallelize_fn = _parallelize_if_needed
    return config


def _parallelize_if_needed(model, **settings):
    from torchtitan.models.llama3.parallelize import parallelize_llama

    is_plain = settings["parallel_dims"].world_size == 1 and not torch.cuda.is_available()
    return model if is_plain else parallelize_llama(model, **settings)


def sharded():
    return _one_layer("tiny")


def _one_layer(flavor):
    """A step's time is nearly all in Python, and a second layer adds a third to it."""
    config = _paced(flavor)
    del as_0_4(config).model.layers[1:]
    return config


def wide():
    """Its weights are large enough for a memory copy to run beside a step."""
    return _one_layer("small")


def two_layers():
    return _paced("tiny")


def tiny_tied():
    return _one_layer("tiny_tied")


def tiny_moe():
    return _one_layer("tiny_moe")


class GraphedTrainer(PacedTrainer):
    """Uses CUDA graphs on any torch. Old ones cannot replay a mask that depends on the batch."""

    @dataclass(kw_only=True, slots=True)
    class Config(PacedTrainer.Config):
        graphs_optimizer: bool = False

    def __init__(self, config):
        config.training.disable_cuda_graphs = False
        if config.graphs_optimizer:
            config.optim.enable_cuda_graph = True
        super().__init__(config)
        length = as_0_4(config).training.max_context_length
        # TorchTitan 0.4 packs the rows into one sequence.
        size = config.training.num_tokens_per_microbatch_per_dp_rank if is_0_4() else length

        def is_earlier_in_row(b, h, q, kv):
            return (q >= kv) & (q // length == kv // length)

        create = cpu_attention.create_block_mask if self.device.type == "cpu" else create_block_mask
        causal = create(is_earlier_in_row, None, None, size, size, device=self.device)
        if is_0_4():
            masks = {type(self.model_parts[0].layers["0"].attention.inner_attention): causal}
            self.model_parts[0]._get_attention_metadata = lambda *args, **kwargs: masks
        else:
            self.model_parts[0].get_attention_masks = lambda *args, **kwargs: causal


def graphed():
    return derive(two_layers(), GraphedTrainer.Config)


def graphed_optimizer():
    return derive(two_layers(), GraphedTrainer.Config, graphs_optimizer=True)


def wide_graphed():
    return derive(wide(), GraphedTrainer.Config)


def wide_graphed_optimizer():
    return derive(wide(), GraphedTrainer.Config, graphs_optimizer=True)
