"""Hooks the passes of TorchTitan's engine, so that a step's gradients are reduced before they are clipped.

Only TorchTitan 0.4 can import this module. Its twin is `compat/titan_0_3/engine.py`.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from torchtitan.components.data import TrainingMicrobatch
from torchtitan.components.validator import Validator
from torchtitan.distributed.cuda_graph import NUM_CUDA_GRAPH_WARMUP_STEPS, cuda_graphs_supported
from torchtitan.trainer import Trainer
from torchtitan.training_engine import ForwardBackwardResult, TrainingEngine

from torchtitan_monarch.adapters.session import Session
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.adapters.titan.optim import OptimizerGraph, TitanAverages
from torchtitan_monarch.adapters.titan.patches import private, statistics
from torchtitan_monarch.adapters.titan.switches import SwitchedCheckpointer
from torchtitan_monarch.adapters.titan.trainer import FaultTolerantTrainer
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.replica.interfaces import RankContext


class HookedTrainer(FaultTolerantTrainer):
    """Builds the recipe's engine with `HookedEngine` before it, and keeps the engine's count of steps."""

    engine_cls: Callable[..., TrainingEngine]

    def __init__(self, config: Trainer.Config, settings: FaultToleranceConfig, context: RankContext) -> None:
        private.skip_assertion_on_device()
        config.checkpointer = config.checkpointer or SwitchedCheckpointer.Config()
        if validator := queries.validator_of(config):
            config.validator = _without_graph_or_even_shards(validator)
        self.engine_cls = functools.partial(_with_hooks(self.engine_cls), self)
        super().__init__(config, settings, context)
        if not isinstance(self.engine, HookedEngine):
            raise ConfigError(
                "The trainer builds its engine by itself; have it name the class in engine_cls."
            )
        self._hooked_engine = self.engine
        self.engine.optimizer_graph = OptimizerGraph.of(self.engine.optim)
        private.raise_on_logged_bad_loss(self.metrics_processor)

    def plan_graphs(self) -> None:
        """Call this as the engine is built, when the recipe's constructor has changed the config."""
        config = self.config
        if config.training.num_tokens_per_train_step > 0 or self._settings.keeps_global_batch:
            _allow_any_number_of_passes(config)
        has_graph = not config.training.disable_cuda_graphs and cuda_graphs_supported()
        self.num_warm_up_steps = NUM_CUDA_GRAPH_WARMUP_STEPS + 1 if has_graph else 1
        # A graph runs no hooks, and a replay for silent corruption runs each pass again.
        self.can_overlap = not has_graph and config.sdc_replayer is None
        self.has_static_gradients = has_graph

    def _attach_replica(self) -> None:
        super()._attach_replica()
        self._hooked_engine.attach(self._replica_session)

    def train_step(self, data_iterator: Iterator[TrainingMicrobatch]) -> None:
        engine = self._hooked_engine
        metrics = self.metrics_processor
        # TorchTitan divides by the steps since the last log, and a replica may have gone back.
        if (metrics.step_last_log or 0) > engine.step:
            metrics.step_last_log = engine.step
        if self.seeds_each_pass:
            engine.seed_pass = self.seed_pass
        engine.step += 1
        engine.is_in_step = True
        try:
            super().train_step(data_iterator)
        finally:
            engine.is_in_step = False

    def before_last_pass(self) -> None:
        if self.has_replica:  # TorchTitan has counted each microbatch as whole, and some may be cut.
            size = self.config.training.num_tokens_per_microbatch_per_dp_rank
            surplus = size * self._replica_feed.num_extra_batches
            self._replica_feed.num_extra_batches = 0
            self._hooked_engine.ntokens_seen -= surplus
            self.metrics_processor.ntokens_since_last_log -= surplus
        super().before_last_pass()


TRAINER_HOOKS = HookedTrainer
"""The class that goes before the recipe's trainer."""


class HookedEngine(private.MicrobatchHook, private.PassSeedingHook, TrainingEngine):
    """Tells the trainer of a step's last pass, and leaves out the passes of a step that has no data.

    TorchTitan counts a step when the optimizer applies it, but a replica's step also passes when a sync drops
    it. So the engine keeps the replica's count in `step`, and derives `num_completed_steps` from that.
    """

    step = 0
    """The number of the step under way, which rises as the step begins."""

    is_in_step = False
    """Whether `step` has begun and the optimizer has yet to apply it."""

    loss: torch.Tensor
    optimizer_graph: OptimizerGraph | None = None
    _replica_session: Session | None = None

    def __init__(self, trainer: HookedTrainer, *args: object, **kwargs: object) -> None:
        self._trainer = trainer
        self._passes_left = 0
        trainer.plan_graphs()
        super().__init__(*args, **kwargs)
        statistics.allow_loss_mesh_of_one(self.parallelism_context)
        trainer.on_ranks_met(self.parallelism_context.dp_replicate * self.parallelism_context.dp_shard)

    @property
    def num_completed_steps(self) -> int:
        return self.step - 1 if self.is_in_step else self.step

    @num_completed_steps.setter
    def num_completed_steps(self, count: int) -> None:
        self.step = count
        self.is_in_step = False

    def state_dict(self) -> dict[str, object]:
        return super().state_dict() | {"step": self.step}

    def forward_backward(
        self,
        *,
        microbatch_groups: list[list[TrainingMicrobatch]],
        global_loss_token_counts: int | torch.Tensor,
        global_routing_token_counts: torch.Tensor,
    ) -> ForwardBackwardResult:
        trainer = self._trainer
        own_counts = torch.as_tensor(global_loss_token_counts, device=self.device)
        loss_counts, routing_counts = trainer.job_totals(
            own_counts, global_routing_token_counts.to(self.device)
        )
        sees_each_pass = trainer.can_overlap and not (trainer.is_idle or self.parallelism_context.pp_enabled)
        if sees_each_pass:
            self._passes_left = len(microbatch_groups)
        else:
            self._passes_left = 0
            trainer.before_last_pass()

        if trainer.is_idle:
            result = self._skip_passes()
        else:
            result = super().forward_backward(
                microbatch_groups=microbatch_groups,
                global_loss_token_counts=loss_counts,
                global_routing_token_counts=routing_counts,
            )
            own_mean = trainer.as_own_mean(result.loss, own_counts, loss_counts)
            result = ForwardBackwardResult(own_mean, result.loss_metrics)

        trainer.after_last_pass(defers=self.optimizer_graph is None)
        self.is_in_step = trainer.has_replica  # The sync may have loaded a state, which clears the flag.
        return result

    def attach(self, session: Session) -> None:
        """End the warm-up. From now on the replica knows of all that the optimizer's step changes."""
        self._replica_session = session
        if self.optim.ema is not None:
            session.keep_averages(TitanAverages(self.optim.ema))
        if self.optimizer_graph is not None:
            session.read_rates_from(self.optimizer_graph.host_rates)

    def optim_step(self) -> torch.Tensor:
        session = self._replica_session
        graph = self.optimizer_graph
        if graph is not None:
            graph.prepare_step()
        if session is None:
            return super().optim_step()
        with session.optimizer_step(is_replayed=graph is not None):
            grad_norm = super().optim_step()
            if self.optim.ema is not None:
                private.queue_behind_offloaded_ema(self.optim.ema)
        return grad_norm

    def before_microbatch(self) -> None:
        self._passes_left -= 1
        if self._passes_left == 0:
            self._trainer.before_last_pass()

    def _skip_passes(self) -> ForwardBackwardResult:
        # A graph for each pass adds to gradients that must stay where they are.
        self.optim.zero_grad(set_to_none=not self.config.training.cuda_graph_per_microbatch_group)
        if self.optimizer_graph is not None:
            self.optimizer_graph.zero_gradients()
        self.loss = torch.zeros_like(self.loss)  # The optimizer's graph takes only the warm-up's shape.
        return ForwardBackwardResult(self.loss, [])


def _with_hooks(engine_class: TrainingEngine) -> type:
    return type(f"Hooked{engine_class.__name__}", (HookedEngine, engine_class), {})


def _allow_any_number_of_passes(config: Trainer.Config) -> None:
    """Capture a CUDA graph for each pass, or none, in place of one graph for a whole step.

    A replica's number of passes changes with the members and at the data's end, but a graph's is fixed.
    """
    training = config.training
    if training.disable_cuda_graphs or not cuda_graphs_supported():
        return
    if config.sdc_replayer is None and not config.parallelism.fsdp_defer_gradient_reduction:
        training.cuda_graph_per_microbatch_group = True
    else:
        training.disable_cuda_graphs = True
        config.optim.enable_cuda_graph = False


def _without_graph_or_even_shards(config: Validator.Config) -> Validator.Config:
    """Copy a validator's config, so that it has no CUDA graph and may read all its data on any ranks.

    The validator's graph would put off the training's graph until syncs are under way. TorchTitan refuses to
    read all the data on several ranks, lest they end apart, but `GlobalValidator` keeps them in step.
    """

    def build(**arguments: object) -> Validator:
        reads_all = getattr(config, "steps", None) == -1
        num_ranks = arguments["dp_world_size"]
        changes = {"cuda_graph_enabled": False, "dp_world_size": 1 if reads_all else num_ranks}
        validator = config.build(**arguments | changes)
        validator.dp_world_size = num_ranks
        return validator

    return private.building_with(config, build)
