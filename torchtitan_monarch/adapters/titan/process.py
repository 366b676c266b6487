"""This module trains in the calling process, under torchrun or alone."""

import os
import sys
from collections.abc import Callable

import torch.distributed as dist

from torchtitan_monarch import net
from torchtitan_monarch.adapters.titan.upstream import Trainer, init_logger
from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED, FatalError
from torchtitan_monarch.ft.replica.rendezvous import meet_at


def default_to_one_rank() -> None:
    """Without torchrun, set up the environment of a job that has only this rank."""
    if "WORLD_SIZE" not in os.environ:
        listener = net.listen(net.LOOPBACK)
        meet_at(f"{net.LOOPBACK}:{listener.getsockname()[1]}", listener.detach(), 0, 1, 0)


def run_in_process(build_trainer: Callable[[], Trainer]) -> int:
    """Build a trainer, train, and return the exit status."""
    init_logger()
    default_to_one_rank()
    trainer = build_trainer()
    try:
        trainer.train()
    except FatalError as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_FAILED
    except SystemExit as request:
        return request.code if isinstance(request.code, int) else EXIT_FAILED
    finally:
        trainer.close()
    dist.destroy_process_group()
    return EXIT_COMPLETED
