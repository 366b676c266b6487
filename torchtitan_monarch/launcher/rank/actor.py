"""The actor in each rank's process. Training runs on a thread, so that the actor can always be reached."""

import gc
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from monarch.actor import Actor, current_rank, endpoint

from torchtitan_monarch import net, rocm
from torchtitan_monarch.adapters.titan import shims
from torchtitan_monarch.adapters.titan.shims import no_final_sleep
from torchtitan_monarch.errors import ConfigError, FatalError, NoMajorityError
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.messages import Orders, ProcessId, sender
from torchtitan_monarch.launcher.rank.link import Link
from torchtitan_monarch.launcher.schedulers.base import Placement
from torchtitan_monarch.supervision import Member

_CAUSES: dict[type, str] = {ConfigError: "config", FatalError: "fatal", NoMajorityError: "no_majority"}


def log_path(job: Job, name: str, member: Member | None, rank: int = 0) -> Path:
    """Relative to the run folder. A standby's log is renamed when it takes a slot."""
    stem = name if member is None else f"replica-{member.slot}-attempt-{member.attempt}"
    return Path("logs", job.id, f"{stem}.log" if rank == 0 else f"{stem}.rank-{rank}.log")


class WorkerActor(Actor):
    def __init__(self, job: Job, name: str, placement: Placement, reports: Any) -> None:
        self._job, self._name, self._placement = job, name, placement
        self._rank = current_rank().rank
        self._num_ranks = job.monarch.hosts_per_replica * job.monarch.procs_per_host
        self._log = job.run_dir / log_path(job, name, None, self._rank)
        self._output = processes.redirect_output(self._log)
        self._process = processes.identify(os.getpid())
        self._link = Link(job, name, self._rank, self._num_ranks, sender(reports))
        self._rendezvous = -1

    @endpoint
    def prepare(self, controller: str) -> tuple[ProcessId, str]:
        """Returns this process, and the address at which the replica's ranks can meet."""
        job, link = self._job, self._link
        job.enter()
        for name, value in {"RUST_LOG": "WARN", **self._placement.environment}.items():
            os.environ.setdefault(name, value)
        link.host = net.choose_address(job.fault_tolerance.interface, controller)
        listener = net.listen(link.host)
        address = f"{link.host}:{listener.getsockname()[1]}"
        self._rendezvous = listener.detach()
        return self._process, address

    @endpoint
    def start(self, rendezvous: str, orders: Orders) -> None:
        self._obey(orders)
        threading.Thread(target=self._run, args=(rendezvous,), name="training", daemon=True).start()

    @endpoint
    def obey(self, orders: Orders) -> None:
        self._obey(orders)

    def _obey(self, orders: Orders) -> None:
        log = self._job.run_dir / log_path(self._job, self._name, orders.member, self._rank)
        self._output.rename(log)
        self._link.obey(orders)

    def _run(self, rendezvous: str) -> None:
        self._link.watch_this_thread()
        try:
            self._train(rendezvous)
        except BaseException as error:
            cause = _CAUSES.get(type(error), "exception")
            detail = traceback.format_exc() if cause == "exception" else str(error)
            self._link.report("failed", cause=cause, detail=detail)
            traceback.print_exc()
            sys.stderr.flush()
        else:
            self._link.report("done")

    def _train(self, rendezvous: str) -> None:
        job, link, placement = self._job, self._link, self._placement
        gc.disable()  # As TorchTitan will. Collections are a fifth of the time that imports take.
        shares_device_as = f"{link.name}-{self._rank}" if placement.shares_devices else None
        link.backend = rocm.prepare_worker(
            placement.devices, job.fault_tolerance.process_group, shares_device_as
        )
        shims.install()
        no_final_sleep.install()
        from torchtitan.tools.logging import init_logger

        from torchtitan_monarch.adapters.titan import process
        from torchtitan_monarch.adapters.titan.trainer import build_trainer

        gc.freeze()
        init_logger()
        config = shims.adapt(job.load_config())
        config.metrics.disable_color_printing = True
        local_rank = self._rank % job.monarch.procs_per_host
        process.meet_at(rendezvous, self._rendezvous, self._rank, self._num_ranks, local_rank)
        link.reach("startup", 0)
        trainer = link.injector.trainer = build_trainer(config, job.fault_tolerance, link)
        trainer.train()
        trainer.close()
