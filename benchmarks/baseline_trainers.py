"""`baseline_trainers.py plain|torchft REPLICA ATTEMPT CONFIG [flags]`: one process of a baseline.

TorchTitan's own trainers run unchanged, with stopwatches that write our event format. TorchFT's
servers listen on every interface while this runs.
"""

import functools
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from torchtitan_monarch import config_registry, rocm
from torchtitan_monarch.adapters.titan import host, patches
from torchtitan_monarch.observe.events import EventLog

Emit = Callable[..., object]
_NCCL_TIMEOUT_MS = 60_000


def after(owner: Any, name: str, report: Callable[[float, Any], object]) -> None:
    """Call `report` with the seconds that each call of a method took, and its result."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.monotonic()
        result = method(*args, **kwargs)
        report(time.monotonic() - started, result)
        return result

    setattr(owner, name, timed)


def synchronize(trainer: Any) -> None:
    import torch

    if trainer.device.type != "cpu":
        torch.cuda.current_stream().synchronize()


def peak_memory(trainer: Any) -> int | None:
    import torch

    return None if trainer.device.type == "cpu" else torch.cuda.max_memory_reserved()


def plain_trainer(recipe: Any, emit: Emit) -> Any:
    trainer = recipe.build()
    after(trainer.checkpointer, "load", lambda seconds, _: emit("restored", seconds=seconds))
    after(trainer.checkpointer, "save", lambda seconds, saved: saved and emit("checkpoint", seconds=seconds))
    return trainer


def torchft_trainer(recipe: Any, settings: Any, replica: int, backend: str, emit: Emit) -> Any:
    from torchft import local_sgd
    from torchtitan.config.override import derive
    from torchtitan.experiments.torchft.checkpoint import TorchFTCheckpointManager
    from torchtitan.experiments.torchft.config.job_config import FaultTolerance
    from torchtitan.experiments.torchft.optimizer import TorchFTOptimizersContainer
    from torchtitan.experiments.torchft.trainer import FaultTolerantTrainer

    fault_tolerance = FaultTolerance(
        enable=True,
        semi_sync_method="diloco",
        sync_steps=settings.sync_steps,
        replica_id=replica,
        group_size=settings.num_replicas,
        process_group=backend,
    )
    if backend == "nccl":
        fault_tolerance.process_group_timeout_ms = _NCCL_TIMEOUT_MS
    trainer = derive(
        recipe,
        FaultTolerantTrainer.Config,
        fault_tolerance=fault_tolerance,
        optimizer=derive(recipe.optimizer, TorchFTOptimizersContainer.Config),
        # It heals the optimizer and the step only with checkpointing on. Its per-step write of the
        # data cursor is off, which can only make it faster.
        checkpoint=TorchFTCheckpointManager.Config(
            enable=True, interval=10**9, enable_ft_dataloader_checkpoints=False
        ),
    ).build()
    manager, hook = trainer.ft_manager.manager, local_sgd.DiLoCo._step_post_hook

    def timed_hook(diloco: Any, *args: Any) -> None:
        if diloco._local_step + 1 < settings.sync_steps:
            return hook(diloco, *args)
        synchronize(trainer)
        started = time.monotonic()
        hook(diloco, *args)
        synchronize(trainer)
        emit(
            "sync_failed" if manager.errored() else "commit",
            step=trainer.step,
            blocked_seconds=time.monotonic() - started,
            participants=list(range(manager.num_participants())),
            peak_memory_bytes=peak_memory(trainer),
        )

    def report_fetch(seconds: float, state: Any) -> None:
        import torch
        from torch.utils._pytree import tree_leaves

        size = sum(leaf.nbytes for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor))
        emit("replica_rejoined", seconds=seconds, bytes=size)

    local_sgd.DiLoCo._step_post_hook = timed_hook
    after(manager._checkpoint_transport, "recv_checkpoint", report_fetch)
    return trainer


def main(system: str, replica: int, attempt: int, config_path: str, flags: list[str]) -> None:
    socket.gethostname = lambda: (
        "localhost"
    )  # TorchFT advertises it, and all traffic is to stay on this host.
    backend = rocm.prepare_worker(None, "auto", f"replica{replica}-{attempt}")
    patches.install()
    from torchtitan.config.override import derive
    from torchtitan.tools.logging import init_logger

    from torchtitan_monarch.adapters.titan.process import default_to_one_rank

    init_logger()
    config = config_registry.load(config_path, flags)
    recipe = host.adapt(derive(config, config.recipe_type))
    event_log = EventLog(config.dump_folder)

    def emit(event: str, **fields: object) -> None:
        event_log.append({"event": event, "replica": replica, "attempt": attempt, **fields})

    emit("replica_started", pids=[os.getpid()])
    default_to_one_rank()
    if system == "plain":
        trainer = plain_trainer(recipe, emit)
    else:
        trainer = torchft_trainer(recipe, config.fault_tolerance, replica, backend, emit)

    steps = 0

    def report_step(*_: object) -> None:
        nonlocal steps
        if (steps := steps + 1) == 1:
            emit("replica_ready")
        emit("step", step=trainer.step, peak_memory_bytes=peak)

    log = trainer.metrics_processor.log
    peak = None

    def log_with_peak(*args: Any, **kwargs: Any) -> None:
        nonlocal peak
        peak = peak_memory(trainer)  # Logging resets it.
        log(*args, **kwargs)

    trainer.metrics_processor.log = log_with_peak
    after(trainer, "train_step", report_step)
    trainer.train()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], sys.argv[5:])
