"""Tells every rank its slot, and the [chaos] faults that are armed for it."""

from torchtitan_monarch.chaos import outages
from torchtitan_monarch.chaos.plan import FaultPlan
from torchtitan_monarch.ft.protocol.messages import Message
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.roster.link.server import LinkServer
from torchtitan_monarch.ft.roster.link.wire import FaultStriking, SlotAssignment
from torchtitan_monarch.launcher.controller.context import ControllerContext
from torchtitan_monarch.launcher.controller.lighthouse import LighthouseSupervisor
from torchtitan_monarch.store import events

_MAY_END_THE_PROCESS = (
    "kill", "segfault", "exception", "oom", "hang", "freeze", "host_loss", "nan", "pause", "partition",
)  # fmt: skip


class Assignments:
    def __init__(
        self, context: ControllerContext, server: LinkServer, lighthouse: LighthouseSupervisor
    ) -> None:
        self._context, self._server, self._lighthouse = context, server, lighthouse
        self._faults = FaultPlan(context.job.chaos, context.job.fault_tolerance.num_replicas)
        self._sent: dict[str, SlotAssignment] = {}

    def of(self, name: str) -> list[Message]:
        """For a rank that has just connected."""
        return [self._sent[name]] if name in self._sent else []

    def tick(self, runs_epilogue: str | None = None) -> None:
        state, sent = self._context.roster.state, {}
        if (
            state.furthest_step and state.seated and state.stop is None
        ):  # Or they would pile up and strike together.
            self._faults.tick(state.now, state.size)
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
        if (fault := self._faults.strike(striking.number)) is None:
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
        elif fault.kind == "controller_loss":
            self.tick()  # The rank is waiting to hear that the fault has been noted.
            seconds = self._context.job.chaos.outage_seconds
            if (lighthouse := self._lighthouse.process) is not None:
                outages.pause(seconds, lighthouse.pid)
            outages.hold_the_gil(seconds)
