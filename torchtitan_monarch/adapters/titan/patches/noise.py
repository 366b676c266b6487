"""These patches remove a wait and some messages that every job would otherwise have."""

import logging

from torchtitan_monarch.adapters.titan.patches.tools import override_in


def drop_routine_warnings() -> None:
    """Drop two warnings of TorchTitan 0.4 and of Grain.

    Why: every job would print them, and they concern nothing that its user has asked for.

    Remove when Grain is silent about a missing JAX, and TorchTitan about its own default setting.
    """
    _drop("absl", "Failed to load jax profiler")
    _drop("torchtitan.components.checkpointer.base", "initial_load_model_only=True has no effect")


def _drop(logger_name: str, text: str) -> None:
    logging.getLogger(logger_name).addFilter(lambda record: text not in str(record.msg))


def skip_final_sleep() -> None:
    """Skip the two seconds that TorchTitan's rank 0 sleeps after training.

    Why: the sleep keeps that process alive for the other ranks, which a controller does anyway.

    Remove when TorchTitan waits with a barrier.
    """
    from torchtitan import trainer

    override_in(trainer, "time", sleep=lambda seconds: None)  # The module has no other sleep.
    trainer.logger.addFilter(lambda record: not str(record.msg).startswith("Sleeping 2 seconds"))
