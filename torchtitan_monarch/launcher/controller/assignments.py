"""Tells every rank its slot, the [chaos] faults that are armed for it, and whether it runs the epilogue."""

from torchtitan_monarch.chaos import outages
from torchtitan_monarch.chaos.plan import FaultPlan
from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED, EXIT_STOPPED
from torchtitan_monarch.ft.protocol.messages import Message
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster.state import JobResult, ReplicaEntry
from torchtitan_monarch.ft.roster.link.server import LinkServer
from torchtitan_monarch.ft.roster.link.wire import FaultStriking, SlotAssignment
from torchtitan_monarch.launcher.controller.context import ControllerContext
from torchtitan_monarch.launcher.controller.host_driver import HostDriver
from torchtitan_monarch.launcher.controller.lighthouse import LighthouseSupervisor
from torchtitan_monarch.launcher.controller.meshes import ReplicaRanks
from torchtitan_monarch.store import events

_MAY_END_THE_PROCESS = (
    "kill", "segfault", "exception", "oom", "hang", "freeze", "host_loss", "nan", "pause", "partition",
    "corrupt_copy",
)  # fmt: skip
_RERUN_ADVICE = "Training is complete, and the same command runs the code after the loop again."


class AssignmentSender:
    """Sends each replica's `SlotAssignment` to its ranks whenever the assignment changes."""

    def __init__(
        self,
        context: ControllerContext,
        server: LinkServer,
        lighthouse: LighthouseSupervisor,
        hosts: HostDriver,
    ) -> None:
        self._context = context
        self._server = server
        self._lighthouse = lighthouse
        self._hosts = hosts
        self._faults = FaultPlan(context.job.chaos, context.job.fault_tolerance.num_replicas)
        self._sent: dict[str, SlotAssignment] = {}

    def last_sent(self, name: str) -> list[Message]:
        """Return a replica's assignment, if it has had any, for a rank that has just connected."""
        return [self._sent[name]] if name in self._sent else []

    def tick(self, runs_epilogue: str | None = None) -> None:
        """Arm the faults that are due, and send what has changed. `runs_epilogue` names a replica."""
        state = self._context.roster.state
        sent = {}
        is_training = state.progress.furthest_step and state.seated_and_well and state.stop is None
        if is_training:
            self._faults.tick(state.now, state.size)
        else:  # Otherwise the faults would pile up, and strike together.
            self._faults.pause()
        for name, entry in state.entries.items():
            faults = self._faults.armed_for(entry.member.slot) if entry.member else {}
            job_step = state.newest.step if faults else 0
            sent[name] = SlotAssignment(
                member=entry.member, faults=faults, job_step=job_step, runs_epilogue=name == runs_epilogue
            )
            if sent[name] != self._sent.get(name):
                for rank in range(self._context.job.num_ranks):
                    self._server.send(name, rank, sent[name])
        self._sent = sent

    def on_striking(self, name: str, striking: FaultStriking) -> None:
        """Record a fault that a rank is about to inject, and carry out those that strike the controller."""
        fault = self._faults.strike(striking.number)
        if fault is None:
            return
        if fault.kind in _MAY_END_THE_PROCESS:
            self._context.roster.feed(ev.ChaosStruck(name))
        self._context.emit(
            events.FaultInjectedEvent(
                replica=fault.replica, kind=fault.kind, phase=fault.phase, step=striking.step
            )
        )
        if fault.kind == "lighthouse":
            self._lighthouse.kill()
        elif fault.kind == "spare_loss":
            self._hosts.lose_a_spare()
        elif fault.kind == "controller_loss":
            self.tick()  # The rank is waiting to hear that the fault has been noted.
            seconds = self._context.job.chaos.outage_seconds
            lighthouse = self._lighthouse.process
            if lighthouse is not None:
                outages.pause(seconds, lighthouse.pid)
            outages.hold_the_gil(seconds)


class Epilogue:
    """Has one replica run a script's code after its loop, and another replica if the first dies."""

    def __init__(self, context: ControllerContext) -> None:
        self._context = context
        self.runner: str | None = None
        """The name of the replica that is to run the code."""

        self.result: JobResult | None = None

    def tick(self, meshes: dict[str, ReplicaRanks]) -> None:
        """Choose a runner or set the result. Call this once training is complete, with the live meshes."""
        state = self._context.roster.state
        able = [entry for name, entry in state.entries.items() if name in meshes and self._is_able(entry)]
        runner = next((entry for entry in able if entry.name == self.runner), None)
        if runner is not None and runner.failure is not None:
            self.result = JobResult(EXIT_FAILED, f"{_RERUN_ADVICE} It has raised:\n{runner.failure.detail}")
        elif runner is not None and len(meshes[runner.name].done_ranks) == self._context.job.num_ranks:
            self.result = JobResult(EXIT_COMPLETED)
        elif state.stop is not None:
            self.result = JobResult(EXIT_STOPPED, f"The script has not run to its end. {_RERUN_ADVICE}")
        elif runner is None:
            members = {entry.member: entry.name for entry in able if entry.member and not entry.failure}
            if not members:
                self.result = JobResult(EXIT_FAILED, f"No replica lived to the script's end. {_RERUN_ADVICE}")
                return
            member = min(members)
            self.runner = members[member]
            job = self._context.job
            log = job.run_dir / job.log_path("", member)
            detail = f"Training is complete. Replica {member.slot} runs the rest of the script, into {log}"
            self._context.emit(events.NoteEvent(detail=detail))

    def _is_able(self, entry: ReplicaEntry) -> bool:
        """Return whether a replica has the final weights, and can be heard."""
        state = self._context.roster.state
        is_lost = entry.stall is not None and entry.stall.seconds > state.rules.outage_seconds
        has_closed = entry.status is not None and entry.status.ending == "completed"
        return has_closed and entry.commit_index == state.newest.commit_index and not is_lost
