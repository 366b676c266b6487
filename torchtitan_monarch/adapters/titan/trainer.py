"""The recipe's own trainer, with the protocol hooked into its steps."""

import copy
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from msgspec.structs import replace
from torchtitan.components.checkpointer.utils import canonical_fqn

from torchtitan_monarch.adapters.titan import components, data, feeding, layout, patches
from torchtitan_monarch.adapters.titan.adapter import TitanAdapter
from torchtitan_monarch.adapters.titan.patches import background_writes, private
from torchtitan_monarch.adapters.titan.settings import checkpointing_of
from torchtitan_monarch.adapters.titan.upstream import Trainer
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.spans import ENDLESS
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.feed import Feed
from torchtitan_monarch.ft.replica.group import limit_waits
from torchtitan_monarch.ft.replica.interfaces import RankContext
from torchtitan_monarch.ft.replica.readers import LoaderCache
from torchtitan_monarch.ft.replica.runtime import ReplicaRuntime
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.backward import Backward
from torchtitan_monarch.store import events

# All replicas must start from the same weights, so that the first sync moves no state.
_DEFAULT_SEED = 0


class StepDropped(Exception):
    """The sync did not admit this step's gradients, so the optimizer must not apply them."""


def build_trainer(
    config: Any, settings: FaultToleranceConfig, context: RankContext
) -> "FaultTolerantTrainer":
    background_writes.install()
    owner = private.owner_of(config)
    hooked = patches.of_this_release("trainer").HookedTrainer
    trainer_type = type(f"FaultTolerant{owner.__name__}", (hooked, owner), {})
    return trainer_type(copy.copy(config), settings, context)


class FaultTolerantTrainer(Trainer):
    """A subclass for each release of TorchTitan calls `on_ranks_met`, and hooks the passes."""

    replica: ReplicaRuntime | None = None
    core: Any
    """What has the model, the optimizers, the checkpointer and the step, under TorchTitan 0.3's names."""

    num_warm_up_steps: int
    can_overlap: bool
    """Whether a reduce may begin in a backward pass."""

    validator: Any

    def __init__(self, config: Any, settings: FaultToleranceConfig, context: RankContext) -> None:
        self._settings = settings
        self._context = context
        self._is_throwaway = False
        self._wants_end = False
        self._backward: Backward | None = None
        self._checkpointing = checkpointing_of(config, settings)
        self.run_dir = config.dump_folder
        config.dump_folder = os.path.join(self.run_dir, "replicas", context.name)
        if config.debug.seed is None:
            config.debug.seed = _DEFAULT_SEED
        self._global_batch_size = layout.value_of(config, feeding.GLOBAL_BATCH)
        if context.logs_metrics:
            config.metrics.enable_tensorboard = config.metrics.enable_wandb = False
        round_steps = context.rules.schedule.round_steps
        config.dataloader = data.dealt(config.dataloader, lambda: round_steps * self._batches_per_step)
        limit_waits(settings.collective_timeout_seconds)
        super().__init__(config)
        if not isinstance(self.dataloader, data.AssignedDataLoader):
            raise ConfigError(
                "The trainer replaced the dataloader that its config builds, so replicas would read the same "
                "data. Set config.dataloader in the recipe, not through an override or in the trainer."
            )

    def on_ranks_met(self, dp_degree: int) -> None:
        self._context.on_ranks_met()
        feeding.take_share(self.config, self._settings, dp_degree)

    def train(self) -> None:
        self._seed = torch.initial_seed()
        self._step_ranks = Ranks()
        core, link = self.core, self._context.link
        shows_loss = self._step_ranks.gather(getattr(core, "pp_has_last_stage", True)).index(True)
        components.report_metrics(
            self.metrics_processor,
            link if self._step_ranks.rank == shows_loss else None,
            lambda: self._is_throwaway,
        )
        is_proven = self._step_ranks.size == 1 or self._context.backend != "nccl"
        may_overlap = self._context.rules.is_per_step and (is_proven or self._settings.enable_sharded_overlap)
        # A pipeline's stages finish their passes at different times, and its schedule may scale gradients.
        if may_overlap and self.can_overlap and self.config.parallelism.pipeline_parallel_degree == 1:
            self._backward = Backward(tensors.ModelTensors(core.model_parts, canonical_fqn).trained.values())
        self._sample = self._plan_data()
        self._warm_up()
        rules, loader = self._context.rules, self.dataloader
        loader_cache = LoaderCache(loader.build, rules.data_spec, loader.dp_rank * loader.num_rows)
        loader.feed = Feed(
            loader_cache, rules.data_spec, self._step_ranks, self._sample, is_endless=loader.is_endless
        )
        loader.on_skip = functools.cache(lambda detail: link.emit(events.LineSkippedEvent(detail=detail)))
        bridge = self._bridge = TitanAdapter(
            self, self._checkpointing, loader.feed, rules.data_spec.num_shards
        )
        bridge.backward = self._backward
        replica = self.replica = ReplicaRuntime(
            bridge, self._settings, self._context, list(core.lr_schedulers)
        )
        core.checkpointer = components.JoiningCheckpointer(core.checkpointer, replica)
        if layout.validator_of(self.config):
            self.validator = components.GlobalValidator(self.validator, replica, link)
        with replica.guard():
            super().train()
            if replica.ending is None:
                raise ConfigError(
                    "The trainer's train() returned before training was complete. To end the job early, "
                    "return False from should_continue_training(), and let Trainer.train() run the loop."
                )
        replica.leave()

    def should_continue_training(self) -> bool:
        assert self.replica is not None
        if not self.replica.should_continue():
            return False
        training = self.config.training
        planned, training.steps = training.steps, self._context.rules.total_steps
        self._wants_end = not super().should_continue_training()
        training.steps = planned
        return True

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        replica = self.replica
        assert replica is not None
        num_passes = replica.before_step(wants_end=self._wants_end)
        if replica.is_idle and not replica.is_joining and (self._wants_end or not replica.state.is_per_step):
            return replica.end_round(wants_end=self._wants_end)
        self._reseed(replica.slot)
        self._is_throwaway = replica.is_idle
        self.gradient_accumulation_steps = max(1, num_passes)
        try:
            super().train_step(data.repeat(self._sample) if replica.is_idle else data_iterator)
        except StepDropped:
            return
        finally:
            self._is_throwaway = False
        replica.after_step()

    def before_last_pass(self) -> None:
        if self.replica is None:
            if self._backward is not None:
                self._backward.learn()
        elif self.replica.state.is_per_step:
            self.replica.before_last_pass()

    def after_last_pass(self) -> None:
        """Call it before clipping, and outside any CUDA graph."""
        if self.replica is None:
            if self._backward is not None:
                self._backward.stop()
        elif self.replica.state.is_per_step and not self.replica.reduce_gradients():
            for router in self._bridge.routers:
                router.load.zero_()
            raise StepDropped

    @property
    def is_idle(self) -> bool:
        """This step has no data, and its passes are left out."""
        return self.replica is not None and self.replica.is_idle

    def close(self) -> None:
        if self.replica is not None:
            self.replica.close()
        super().close()

    @property
    def _batches_per_step(self) -> int:
        return self.gradient_accumulation_steps * layout.batches_per_pass(self.config)

    def _reseed(self, slot: int) -> None:
        """Dropout then differs between replicas, and is the same after a resume."""
        seed = xxhash.xxh64_intdigest(f"{self._seed} {slot} {self.core.step}".encode()) >> 1
        # `torch.manual_seed` would also record a stack trace for each kind of device that is absent.
        torch.default_generator.manual_seed(seed)
        if self.core.device.type != "cpu":
            torch.cuda.manual_seed(seed)

    def _plan_data(self) -> data.Batch:
        """Complete the rules with what only a loader knows. Returns its first batch."""
        training, settings = self.config.training, self._settings
        loader = self.dataloader.build(0, 1 if self.dataloader.is_indexed else settings.num_replicas)
        plan = feeding.feeding_of(self, settings, loader, self._global_batch_size)
        if plan.is_bounded:
            training.steps = data_plan.planned_steps(plan)
            self.core.lr_schedulers = layout.value_of(self.config, "lr_scheduler").build(
                optimizers=self.core.optimizers, training_steps=training.steps
            )
        total_steps = ENDLESS if plan.is_bounded else training.steps
        self._context.rules = replace(self._context.rules, data_spec=plan, total_steps=total_steps)
        return data.first_batch(loader)

    def _warm_up(self) -> None:
        """Run real steps at a learning rate of zero, so that all is compiled before anyone waits for us."""
        core = self.core
        core.optimizers.state_dict()  # Creates the state of weights that these steps may not use.
        trainer_state = copy.deepcopy(core.state_dict())
        buffers = tensors.ModelTensors(core.model_parts, canonical_fqn).averaged.values()
        saved_buffers = [tensors.local(buffer).clone() for buffer in buffers]
        self._is_throwaway = True
        for _ in range(self.num_warm_up_steps):
            for optimizer in core.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = 0.0
            super().train_step(data.repeat(self._sample))
        self._is_throwaway = False
        for buffer, saved in zip(buffers, saved_buffers, strict=True):
            tensors.local(buffer).copy_(saved)
        core.load_state_dict(trainer_state)
        if core.device.type != "cpu":
            torch.cuda.empty_cache()  # Or the outer state would settle in blocks that every step needs.
