"""Makes the recipe's own trainer drive a `Session`. TorchTitan's loop still runs, and is never copied.

| TorchTitan's loop calls | Which leads to |
|---|---|
| `engine.load_checkpoint` | `Session.join`, through `components.JoiningCheckpointer` |
| `should_continue_training` | `Session.should_continue` |
| `train_step` | `Session.begin_step`, the recipe's own step, and `Session.end_step` |
| `engine.forward_backward`, in that step | `Session.job_totals`, `before_last_pass` and `reduce` |
| Its clipping, and then its optimizers | `Session.agree_on_norm`, and then `Session.before_update` |
| `validator.validate` | `Session.validation`, through `validation.GlobalValidator` |
"""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torchtitan.components.checkpointer.utils import canonical_fqn

from torchtitan_monarch.adapters.session import Session, StepDropped
from torchtitan_monarch.adapters.titan import components, cutting, data, installed, tallies
from torchtitan_monarch.adapters.titan.adapter import TitanAdapter
from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.adapters.titan.patches import (
    background_writes,
    compiled_shapes,
    cpu,
    private,
    warm_compiles,
)
from torchtitan_monarch.adapters.titan.random_numbers import Generators
from torchtitan_monarch.adapters.titan.reporting import MetricsReporter
from torchtitan_monarch.adapters.titan.settings import checkpointing_of, refuse_changed_checkpointer
from torchtitan_monarch.adapters.titan.upstream import Trainer
from torchtitan_monarch.adapters.titan.validation import GlobalValidator
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.replica.group import limit_waits
from torchtitan_monarch.ft.replica.interfaces import RankContext
from torchtitan_monarch.ft.replica.optimizer_gate import OptimizerGate
from torchtitan_monarch.ft.replica.readers import Batch
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.store import events

if TYPE_CHECKING:
    from torchtitan.components.data import TrainingMicrobatch

    from torchtitan_monarch.adapters.titan.engine import HookedEngine

# All replicas must start from the same weights, so that the first sync moves no state.
_DEFAULT_SEED = 0
_LEFT_SHARE = (
    "The recipe's train_step took fewer passes than gradient_accumulation_steps, which rises while a replica "
    "is away. The rest are trained on later, so the model is not that of a run with no faults."
)


def build_trainer(
    config: Trainer.Config, settings: FaultToleranceConfig, context: RankContext
) -> FaultTolerantTrainer:
    """Build the trainer that the config names, with our hooks placed before the recipe's own class."""
    folder = _own_folder(config.dump_folder, context)
    background_writes.open_structured_log(folder, is_enabled=config.debug.enable_structured_logging)
    background_writes.install()
    if not cpu.is_selected():
        warm_compiles.install()
    recipes_class = private.owner_of(config)
    bases = (installed.engine.TRAINER_HOOKS, recipes_class)
    trainer_class = type(f"FaultTolerant{recipes_class.__name__}", bases, {})
    return trainer_class(copy.copy(config), settings, context)


def _own_folder(run_dir: str, context: RankContext) -> str:
    return os.path.join(run_dir, "replicas", context.name)


class FaultTolerantTrainer(Trainer):
    """Overrides the methods of TorchTitan's trainer at which a replica must act.

    The passes of a step are the engine's, so a subclass in `engine.py` hooks those. That subclass sets the
    attributes below, and calls the methods from `on_ranks_met` to `after_last_pass`.

    The recipe's own trainer shares this object's attributes. So ours avoid the names that a recipe is likely
    to use, such as `_context`, `_session` and `_engine`.
    """

    _hooked_engine: HookedEngine
    """The engine has the model, the optimizers, the checkpointer and the step."""

    num_warm_up_steps: int
    can_overlap: bool
    """Whether the backward pass runs its hooks once, so that a reduce may begin in that pass."""

    seeds_each_pass = False
    """The model draws random numbers, and any replica may compute any pass. The warm-up finds this out."""

    _has_left_share = False
    _microbatch_cutter: cutting.MicrobatchCutter | None = None
    has_static_gradients: bool
    """Whether a CUDA graph holds the gradients' addresses."""

    validator: GlobalValidator

    def __init__(self, config: Trainer.Config, settings: FaultToleranceConfig, context: RankContext) -> None:
        self._settings = settings
        self._rank_context = context
        self._is_throwaway = False
        """The step under way is a warm-up or has no data, so its metrics mean nothing."""

        self._checkpointing = checkpointing_of(config, settings)
        self.run_dir = config.dump_folder
        config.dump_folder = _own_folder(self.run_dir, context)
        if config.debug.seed is None:
            config.debug.seed = _DEFAULT_SEED
        if context.logs_metrics and not config.metrics.save_for_all_ranks:
            config.metrics.enable_tensorboard = config.metrics.enable_wandb = False
        round_steps = context.rules.schedule.round_steps
        config.dataloader = data.assigned(
            config.dataloader, lambda: round_steps * self._microbatches_per_step
        )
        limit_waits(settings.collective_timeout_seconds)
        checkpointer = copy.copy(queries.checkpointer_of(config))
        super().__init__(config)
        refuse_changed_checkpointer(checkpointer, config)
        if not isinstance(self.dataloader, data.AssignedDataLoader):
            raise ConfigError(
                "The trainer replaced the dataloader that its config builds, so replicas would read the same "
                "data. Set config.dataloader in the recipe, not through an override or in the trainer."
            )

    def on_ranks_met(self, dp_degree: int) -> None:
        """Call this once the process group exists, and before TorchTitan works out its accumulation."""
        self._rank_context.on_ranks_met()
        # This cannot be read sooner: a recipe's constructor may set the sequence length, as Flux's does.
        self._job_passes_per_step = data.take_share(self.config, self._settings, dp_degree)

    def train(self) -> None:
        """Warm up, join the job, and run the recipe's own `train` as a replica."""
        self._generators = Generators(self._hooked_engine.device)
        session = Session(self._rank_context, self._settings)
        self._replica_session = session
        self._send_metrics_to_job()
        self._allow_overlap_if_possible()
        self._sample = self._plan_data()
        tallies.prepare_model(self._hooked_engine.model_parts, session, runs_hooks=self.can_overlap)
        self._warm_up()
        self._attach_replica()
        with session.guard():
            super().train()
            if session.ending is None:
                raise ConfigError(
                    "The trainer's train() returned before training was complete. To end the job early, "
                    "return False from should_continue_training(), and let Trainer.train() run the loop."
                )
        session.leave()

    def should_continue_training(self) -> bool:
        """The job decides when the loop ends. The recipe's own answer is a request to end the job."""
        if not self._replica_session.should_continue():
            return False
        # A job that its data bounds may outlast its planned steps, which must not look like the end.
        training = self.config.training
        planned_steps = training.steps
        training.steps = self._rank_context.rules.total_steps
        self._replica_session.request_end(not super().should_continue_training())
        training.steps = planned_steps
        return True

    def train_step(self, data_iterator: Iterator[TrainingMicrobatch]) -> None:
        session = self._replica_session
        num_passes = session.begin_step()
        if num_passes is None:
            return
        self._seed_step()
        # With no data, TorchTitan still clips and steps. It is given one pass, which the engine leaves out.
        self._is_throwaway = num_passes == 0
        self.gradient_accumulation_steps = max(1, num_passes)
        try:
            with self._metrics_reporter.step():
                super().train_step(data_iterator if num_passes else data.repeat(self._sample))
                session.before_update()  # A recipe may have left the optimizer out.
        except StepDropped:
            return
        finally:
            self._is_throwaway = False
        if self._replica_feed.has_unfed_share and not self._has_left_share and session.ranks.rank == 0:
            self._has_left_share = True
            self._rank_context.link.emit(events.WarningEvent(detail=_LEFT_SHARE))
        session.end_step()

    def seed_pass(self, number: int, stage: str) -> None:
        """Call this before each stage of a step's pass, so that its random numbers follow its data."""
        if self.seeds_each_pass and number < len(self._replica_feed.places):
            shard, start, _ = self._replica_feed.places[number]
            self._generators.seed(stage, shard, start)

    def job_totals(self, loss_counts: torch.Tensor, *others: torch.Tensor) -> list[torch.Tensor]:
        """Return the step's denominators, given the replica's. It raises `StepDropped` to end the step."""
        counts = [loss_counts, *others]
        if self._has_replica_session:
            counts = list(self._replica_session.job_totals(counts))
        # If every label is masked the loss is 0, and must not become 0 / 0.
        return [counts[0].clamp_min(1), *counts[1:]]

    def as_own_mean(self, loss: torch.Tensor, own: torch.Tensor, totals: torch.Tensor) -> torch.Tensor:
        """Turn a loss that is divided by the job's tokens into one that is divided by the replica's."""
        if not self._hooked_engine.pp_has_last_stage:
            return loss
        if self.has_replica:
            self._metrics_reporter.add_loss(loss)
        return loss.detach() * (totals.reshape(-1)[0] / own.reshape(-1)[0].clamp_min(1))

    def before_last_pass(self) -> None:
        """Call this before the forward and backward pass that completes a step's gradients."""
        if self._has_replica_session:
            self._replica_session.before_last_pass()

    def after_last_pass(self, *, defers: bool = True) -> None:
        """Call this before clipping, and outside any CUDA graph. It raises `StepDropped` to end the step."""
        if self.seeds_each_pass:
            self._seed_step()  # An optimizer may round at random, and must do so alike in every replica.
        if self._has_replica_session and not self._replica_session.reduce(defers=defers):
            raise StepDropped

    @property
    def has_replica(self) -> bool:
        """Whether the warm-up is over. Passes before then are this rank's own, and count for nothing."""
        return self._has_replica_session and self._replica_session.is_attached

    @property
    def is_idle(self) -> bool:
        """Whether this step has no data, so that its passes must be left out."""
        return self.has_replica and self._replica_session.is_idle

    def close(self) -> None:
        if self._has_replica_session:
            self._replica_session.close()
        super().close()

    @property
    def _has_replica_session(self) -> bool:
        """Whether `train` has begun. A recipe's constructor may run passes of its own before that."""
        return hasattr(self, "_replica_session")

    @property
    def _microbatches_per_step(self) -> int:
        return self.gradient_accumulation_steps * queries.batches_per_pass(self.config)

    def _send_metrics_to_job(self) -> None:
        private.skip_metrics_while(self.metrics_processor, lambda: self._is_throwaway)
        self._metrics_reporter = MetricsReporter(
            self.metrics_processor,
            self._replica_session,
            self._rank_context.link.emit,
            knows_loss=self._hooked_engine.pp_has_last_stage,
        )

    def _allow_overlap_if_possible(self) -> None:
        def trained_weights() -> Iterator[torch.Tensor]:
            yield from tensors.ModelTensors(self._hooked_engine.model_parts, canonical_fqn).trained.values()

        # A pipeline's stages finish their passes at different times, and its schedule may scale gradients.
        has_pipeline = self.config.parallelism.pipeline_parallel_degree > 1
        # An offloaded gradient is still on its way to the host when its hook runs.
        if self.can_overlap and not (has_pipeline or self.config.training.enable_cpu_offload):
            self._replica_session.allow_overlap(trained_weights())

    def _plan_data(self) -> Batch:
        """Give the session what only a loader knows of the data, and return the loader's first batch."""
        training = self.config.training
        num_shards = 1 if self.dataloader.is_indexed else self._settings.num_replicas
        loader = self.dataloader.build(0, num_shards)
        data_spec = data.data_spec_of(self, self._settings, loader, self._job_passes_per_step)
        if data_spec.is_bounded:
            training.steps = data_plan.planned_steps(data_spec)
            optim = self._hooked_engine.optim
            optim.lr_schedulers = as_0_4(self.config).optim.lr_scheduler.build(
                optimizers=optim.optimizers, training_steps=training.steps
            )
        self._replica_session.plan(data_spec, training.steps)
        return data.first_batch(loader)

    def _warm_up(self) -> None:
        """Run real steps at a learning rate of zero, so that all is compiled before any peer waits for us."""
        engine = self._hooked_engine
        engine.optim.optimizers.state_dict()  # This creates state even for weights that get no gradient.
        engine_state = copy.deepcopy(engine.state_dict())
        model = tensors.ModelTensors(engine.model_parts, canonical_fqn)
        changing = list(model.averaged.values())
        if private.has_hooks_after_step(engine.optim.optimizers):  # QK-clip moves weights at any rate.
            changing += model.trained.values()
        saved_tensors = [tensors.local(tensor).to("cpu", copy=True) for tensor in changing]
        self._is_throwaway = True
        random_state = self._generators.state()
        for _ in range(self.num_warm_up_steps):
            self._take_warm_up_step(self._sample)
        if self._rank_context.rules.data_spec.shares_steps:
            self._prepare_to_share_steps(draws_numbers=self._generators.state() != random_state)
        self._is_throwaway = False
        for tensor, saved in zip(changing, saved_tensors, strict=True):
            tensors.local(tensor).copy_(saved)
        engine.load_state_dict(engine_state)
        if engine.device.type != "cpu":
            torch.cuda.empty_cache()  # Or the outer state would settle in blocks that every step needs.

    def _take_warm_up_step(self, batch: Batch) -> None:
        for optimizer in self._hooked_engine.optim.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 0.0
        super().train_step(data.repeat(batch))

    def _prepare_to_share_steps(self, *, draws_numbers: bool) -> None:
        """Find out whether passes can be cut by rows, and compile the shape of a cut pass if so."""
        ranks = self._replica_session.ranks
        self.seeds_each_pass = not ranks.all(not draws_numbers)
        has_graph = self.num_warm_up_steps > 1
        # A cut would change which numbers a row draws, and a CUDA graph has one shape.
        if not ranks.all(compiled_shapes.has_room_for_a_shape()) or self.seeds_each_pass or has_graph:
            return
        is_eager = ranks.all(self._hooked_engine.device.type == "cpu" and not compiled_shapes.has_compiled())
        cutter = cutting.cutter_for(
            self.config, self._sample, self._rank_context.rules, ranks, is_any_shape_free=is_eager
        )
        if cutter is not None and not is_eager:
            with compiled_shapes.kept_static():
                self._take_warm_up_step(cutter.small_batch())
        self._microbatch_cutter = cutter

    def _attach_replica(self) -> None:
        """Build the replica, and route TorchTitan's data, checkpoints and validation through the session."""
        session = self._replica_session
        engine = self._hooked_engine
        link = self._rank_context.link
        on_skip = functools.cache(lambda detail: link.emit(events.LineSkippedEvent(detail=detail)))
        feed = self.dataloader.read_from(session, self._sample, on_skip, self._microbatch_cutter)
        self._replica_feed = feed
        num_shards = self._rank_context.rules.data_spec.num_shards
        adapter = TitanAdapter(self, engine, self._checkpointing, feed, num_shards)
        if self._settings.is_exact:
            num_copies = self.config.parallelism.tensor_parallel_degree
            adapter.tallies = [*adapter.tallies, self._metrics_reporter.loss_tally(engine.device, num_copies)]
        fits_gate = OptimizerGate.fits(adapter.optimizers)  # The hooks that come next are the replica's own.
        self._wait_for_sum_at_update()
        session.attach(adapter, list(engine.optim.lr_schedulers))
        if fits_gate:
            session.allow_gate()
        engine.checkpointer = components.JoiningCheckpointer(engine.checkpointer, self._join_job)
        if queries.validator_of(self.config):
            self.validator = GlobalValidator(self.validator, session, queries.batches_per_pass(self.config))

    def _join_job(self) -> None:
        """Wait for a slot and a state. The first member of an epoch then gives the job's notes."""
        session = self._replica_session
        session.join()
        link = self._rank_context.link
        if (
            session.ending is None
            and session.ranks.rank == 0
            and link.member in session.last_commit.members[:1]
        ):
            for note in tallies.notes_on(self.config, self._settings.num_replicas):
                link.emit(events.NoteEvent(detail=note))

    def _wait_for_sum_at_update(self) -> None:
        """Put off the step's one wait for the device until TorchTitan has queued its clipping norm."""
        session = self._replica_session
        engine = self._hooked_engine
        num_weights = sum(len(list(part.parameters())) for part in engine.model_parts)
        private.watch_clipping(num_weights, session.agree_on_norm)
        private.route_optimizer_step(engine.optim.optimizers, self._step_optimizers)
        for optimizer in engine.optim.optimizers:  # A recipe may step them one by one.
            optimizer.register_step_pre_hook(lambda *_: session.before_update())

    def _step_optimizers(self, step: Callable[[], object], may_gate: bool) -> None:
        self._replica_session.step_optimizers(step, may_gate=may_gate)

    def _seed_step(self) -> None:
        """Where replicas have data of their own, the slot makes their dropout differ, also after a resume."""
        step = self._hooked_engine.step
        if self._rank_context.rules.data_spec.shares_steps:
            self._generators.seed(step)
        else:
            self._generators.seed(self._replica_session.slot, step)
