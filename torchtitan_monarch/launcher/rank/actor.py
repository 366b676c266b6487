"""Defines the actor in each rank's process. Training runs on a thread, so the actor can always answer."""

import multiprocessing
import os
import sys
import traceback

from monarch.actor import Actor, current_rank, endpoint

from torchtitan_monarch import background, net, rocm
from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.replica import failures
from torchtitan_monarch.ft.roster.link.wire import Hello, RankDone
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.host import frozen_ranks
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.log_pipe import redirect_output
from torchtitan_monarch.launcher.patches import frame_stack
from torchtitan_monarch.launcher.processes import ProcessId
from torchtitan_monarch.launcher.rank.context import ControllerRankContext
from torchtitan_monarch.launcher.schedulers.base import Placement
from torchtitan_monarch.launcher.stacks import StackWriter
from torchtitan_monarch.store import run_folder


class RankActor(Actor):
    """Runs one rank. The controller calls `prepare` on all of a replica's ranks, and then `start`."""

    def __init__(
        self, job: Job, rules: Rules, name: str, first_rank: int, placement: Placement, controller: str
    ) -> None:
        """Each host's ranks are a mesh of their own, which begins at the replica's rank `first_rank`."""
        self._job = job
        self._rules = rules
        self._name = name
        self._placement = placement
        self._controller = controller
        self._rank = first_rank + current_rank().rank
        assert job.run is not None
        run_folder.hold(job.run_dir, job.run, job.id)
        self._log = redirect_output(job.run_dir / job.log_path(name, None, self._rank))
        self._stacks = StackWriter()

    @endpoint
    def prepare(self) -> tuple[ProcessId, str]:
        """Return this process's id, and an address at which the replica's ranks can meet."""
        self._job.enter()
        for name, value in {"RUST_LOG": "WARN", **self._placement.environment}.items():
            os.environ.setdefault(name, value)
        self._host = net.choose_address(
            self._job.fault_tolerance.interface, net.split_address(self._controller)[0]
        )
        listener = net.listen(self._host)
        address = f"{self._host}:{listener.getsockname()[1]}"
        self._listener_descriptor = listener.detach()
        return processes.identify(os.getpid()), address

    @endpoint
    def start(self, rendezvous: str) -> None:
        """Begin to train. `rendezvous` is the address that rank 0's `prepare` has returned."""
        frozen_ranks.begin_beating()
        background.start_vital("training", lambda: self._run(rendezvous))

    def _rename_log(self, member: Member) -> None:
        self._log.rename(self._job.run_dir / self._job.log_path(self._name, member, self._rank))

    def _run(self, rendezvous: str) -> None:
        job = self._job
        self._stacks.name_training_thread()
        context = ControllerRankContext(
            job, self._rules, self._name, self._rank, self._host, self._stacks, self._rename_log
        )
        hello = Hello(job=job.id, name=self._name, rank=self._rank)
        context.link.open(self._controller, job.token, lambda: hello, self._rules.pulse_seconds)
        try:
            frame_stack.call_with_room(lambda: self._train(context, rendezvous))
        except BaseException as error:
            traceback.print_exc()
            sys.stderr.flush()
            context.link.report_failure(failures.describe(error, str(job.run_dir)))
        sys.stdout.flush()
        context.link.client.deliver(RankDone())

    def _train(self, context: ControllerRankContext, rendezvous: str) -> None:
        job = self._job
        placement = self._placement
        # Monarch chooses `forkserver`, in which each worker of a loader imports torch and unpickles its data.
        multiprocessing.set_start_method(None, force=True)
        shares_device_as = f"{context.name}-{self._rank}" if placement.shares_devices else None
        context.backend = rocm.prepare_worker(
            placement.devices, job.fault_tolerance.process_group, shares_device_as
        )
        train = job.workload.load()
        # These import torch, which needs its mask first.
        from torchtitan_monarch.ft.patches import signed_pickles
        from torchtitan_monarch.ft.replica.rendezvous import meet_at

        signed_pickles.install(job.token)
        local_rank = self._rank % job.monarch.procs_per_host
        meet_at(rendezvous, self._listener_descriptor, self._rank, job.num_ranks, local_rank)
        context.await_assignment()
        context.fault_point("startup", 0)
        train(job.fault_tolerance, context)
