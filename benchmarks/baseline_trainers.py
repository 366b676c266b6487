"""`baseline_trainers.py plain|torchft REPLICA ATTEMPT CONFIG [flags]`: one process of a baseline.

TorchTitan's own trainers run unchanged, with stopwatches that write our event format. The TorchFT trainer
takes its method from our `fault_tolerance` table. Its servers listen on every interface while this runs.
"""

import functools
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchtitan_monarch import config_registry, rocm
from torchtitan_monarch.adapters.titan import host
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.observe.events import EventLog

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

Emit = Callable[..., object]
_NCCL_TIMEOUT_MS = 60_000


def after(owner: object, name: str, report: Callable[[float, Any], object]) -> None:
    """Call `report` with the seconds that each call of a method took, and with its result."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def timed(*args: object, **kwargs: object) -> object:
        started = time.monotonic()
        result = method(*args, **kwargs)
        report(time.monotonic() - started, result)
        return result

    setattr(owner, name, timed)


def plain_trainer(recipe: "Trainer.Config", emit: Emit) -> "Trainer":
    import stopwatches

    trainer = recipe.build()
    engine = trainer.engine
    after(engine, "load_checkpoint", lambda seconds, _: emit("restored", seconds=seconds))
    after(engine, "save_checkpoint", lambda seconds, saved: saved and emit("checkpoint", seconds=seconds))

    emit("all_reduce", seconds=stopwatches.all_reduce_seconds(engine.model_param_count, engine.device))
    return trainer


def torchft_trainer(
    recipe: "Trainer.Config", settings: FaultToleranceConfig, replica: int, backend: str, emit: Emit
) -> "Trainer":
    import torch
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
    from torch.utils._pytree import tree_leaves
    from torchtitan.config import derive
    from torchtitan.experiments.torchft.checkpoint import TorchFTCheckpointManager
    from torchtitan.experiments.torchft.config.job_config import FaultTolerance
    from torchtitan.experiments.torchft.optimizer import TorchFTOptim, TorchFTOptimizersContainer
    from torchtitan.experiments.torchft.trainer import FaultTolerantTrainer

    if not hasattr(FSDPState(), "_fsdp_param_groups"):  # An older torch has one group for a module.
        FSDPState._fsdp_param_groups = property(  # type: ignore[assignment, misc]
            lambda state: [state._fsdp_param_group] if state._fsdp_param_group else []
        )
    fault_tolerance = FaultTolerance(
        enable=True,
        semi_sync_method=None if settings.method == "none" else settings.method,
        sync_steps=settings.rounds.sync_steps,
        replica_id=replica,
        group_size=settings.num_replicas,
        process_group=backend,
        # With the quorum in the background, a donor can crash as it exports its state beside a forward pass.
        use_async_quorum=False,
    )
    if backend == "nccl":
        fault_tolerance.process_group_timeout_ms = _NCCL_TIMEOUT_MS
    optimizer = derive(recipe.optim.optimizer, TorchFTOptimizersContainer.Config)
    # It heals the optimizer and the step only with a checkpointer. Its write of the data cursor at every
    # step is off, which can only make it faster.
    checkpointer = TorchFTCheckpointManager.Config(interval=10**9, enable_ft_dataloader_checkpoints=False)
    trainer = derive(
        recipe,
        FaultTolerantTrainer.Config,
        fault_tolerance=fault_tolerance,
        optim=derive(recipe.optim, TorchFTOptim.Config, optimizer=optimizer),
        checkpointer=checkpointer,
    ).build()

    def report_fetch(seconds: float, state: object) -> None:
        size = sum(leaf.nbytes for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor))
        emit("replica_rejoined", seconds=seconds, bytes=size)

    after(trainer.engine.ft_manager.manager._checkpoint_transport, "recv_checkpoint", report_fetch)
    if settings.method == "diloco":
        report_rounds(trainer, settings.rounds.sync_steps, emit)
    if hasattr(trainer, "validator"):
        # Each replica would report the loss of its own shard, and no replica that of the whole text.
        trainer.validator.dp_world_size = 1
        trainer.validator.dp_rank = 0
        after(trainer.validator, "validate", lambda seconds, _: emit("validated_all", seconds=seconds))
    return trainer


def report_rounds(trainer: "Trainer", sync_steps: int, emit: Emit) -> None:
    """Time the syncs of TorchFT's DiLoCo, which run in a hook after the optimizer's step."""
    import stopwatches
    from torchft import local_sgd

    engine = trainer.engine
    manager = engine.ft_manager.manager
    hook = local_sgd.DiLoCo._step_post_hook

    def timed_hook(diloco: local_sgd.DiLoCo, *args: object) -> None:
        if diloco._local_step + 1 < sync_steps:
            hook(diloco, *args)
            return
        started = stopwatches.now(engine.device)
        hook(diloco, *args)
        emit(
            "sync_failed" if manager.errored() else "commit",
            step=engine.num_completed_steps + 1,
            blocked_seconds=stopwatches.now(engine.device) - started,
            participants=list(range(manager.num_participants())),
        )

    local_sgd.DiLoCo._step_post_hook = timed_hook


def report_steps(trainer: "Trainer", emit: Emit) -> None:
    is_ready = False

    def report_step(*_: object) -> None:
        nonlocal is_ready
        if not is_ready:
            is_ready = True
            emit("replica_ready")
        emit("step", step=trainer.engine.num_completed_steps)

    after(trainer, "train_step", report_step)
    trainer.metrics_processor.log_validation = lambda loss, step: emit("validation", step=step, loss=loss)


def main(system: str, replica: int, attempt: int, config_path: str, flags: list[str]) -> None:
    # TorchFT advertises this name, and all traffic is to stay on this host.
    socket.gethostname = lambda: "localhost"
    rank = int(os.environ.get("RANK", "0"))
    backend = rocm.prepare_worker(None, "auto", f"replica{replica}-{attempt}-{rank}")
    from torchtitan_monarch.adapters.titan.process import default_to_one_rank
    from torchtitan_monarch.adapters.titan.upstream import derive, init_logger
    from torchtitan_monarch.recipes.startup import with_job_defaults

    init_logger()
    config = with_job_defaults(config_registry.load(config_path, flags))
    recipe = host.adapt(derive(config, config.recipe_type))
    event_log = EventLog(config.dump_folder)

    def emit(event: str, **fields: object) -> None:
        if rank == 0:
            event_log.append({"event": event, "replica": replica, "attempt": attempt, **fields})

    default_to_one_rank()
    if system == "plain":
        trainer = plain_trainer(recipe, emit)
    else:
        trainer = torchft_trainer(recipe, config.fault_tolerance, replica, backend, emit)
    report_steps(trainer, emit)
    trainer.train()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], sys.argv[5:])
