"""Keeps a Lighthouse running. It holds no state, so a replacement costs the replicas only a retried sync."""

import itertools
from concurrent.futures import Future

from torchtitan_monarch import net
from torchtitan_monarch.errors import EXIT_FAILED
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.controller.context import ControllerContext
from torchtitan_monarch.launcher.controller.meshes import LighthouseMesh
from torchtitan_monarch.launcher.processes import ProcessId
from torchtitan_monarch.store import events

_MAX_FAILED_STARTS = 5


class LighthouseSupervisor:
    """Starts the Lighthouse's process, replaces it when it fails, and tells the roster where it listens."""

    def __init__(self, context: ControllerContext) -> None:
        self._context = context
        self._numbers = itertools.count()
        self._failed_starts = 0
        self._current: LighthouseMesh | None = None

    @property
    def process(self) -> ProcessId | None:
        return self._current.process if self._current else None

    def tick(self) -> None:
        if self._current is None and self._failed_starts <= _MAX_FAILED_STARTS:
            self._spawn()
        elif self.process is not None:
            end = processes.how_ended(self.process)
            if end:
                self.replace(end)

    def kill(self) -> None:
        if self._current is not None:
            self._current.kill()

    def replace(self, detail: str) -> None:
        """End the present Lighthouse for that reason. The next tick starts another."""
        context = self._context
        lighthouse, self._current = self._current, None
        if lighthouse is not None:
            context.loop.offload(lighthouse.stop)
            context.emit(events.LighthouseFailedEvent(detail=detail))
            context.roster.feed(ev.LighthouseMoved(None))

    def _spawn(self) -> None:
        context = self._context
        lighthouse = self._current = LighthouseMesh(context.spawners, f"lighthouse{next(self._numbers)}")

        def on_spawned(started: Future[tuple[ProcessId, str]]) -> None:
            error = started.exception()
            if error is None:
                lighthouse.process, url = started.result()
                self._failed_starts = 0
                context.emit(events.LighthouseStartedEvent(pid=lighthouse.process.pid, address=url))
                context.roster.feed(ev.LighthouseMoved(url))
                return
            self.replace(str(error))
            self._failed_starts += 1
            if self._failed_starts > _MAX_FAILED_STARTS:
                context.roster.feed(ev.StopAsked(EXIT_FAILED, f"The Lighthouse cannot be started: {error}"))

        context.loop.offload(
            lambda: lighthouse.spawn(context.job, net.split_address(context.address)[0]), on_spawned
        )
