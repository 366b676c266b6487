"""Keeps a Lighthouse running. It holds no state, so a new one costs the replicas only a retried sync."""

from concurrent.futures import Future

from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.controller.meshes import Lighthouse
from torchtitan_monarch.launcher.controller.restart_policy import RestartBudget
from torchtitan_monarch.launcher.controller.seat import Failure, Site
from torchtitan_monarch.launcher.messages import ProcessId, Report

_SILENCE_SECONDS = 15.0


class LighthouseKeeper:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._budget = RestartBudget(max_restarts=5, backoff_seconds=0.0)
        self._current: Lighthouse | None = None

    @property
    def url(self) -> str | None:
        return self._current.url if self._current else None

    def tick(self, now: float) -> None:
        if self._current is None:
            self._spawn()
        elif self._current.process is not None and (end := processes.how_ended(self._current.process)):
            self._drop(end)
        elif self.url is not None and now - self._current.heard_at > _SILENCE_SECONDS:
            self._drop(f"silent for {_SILENCE_SECONDS:.0f} s")

    def on_report(self, report: Report, now: float) -> None:
        if self._current is not None and report.sender == self._current.name:
            self._current.heard_at = now

    def on_mesh_failure(self, name: str, detail: str) -> None:
        if self._current is not None and name == self._current.name:
            self._drop(detail)

    def forgive_silence(self, now: float) -> None:
        if self._current is not None:
            self._current.heard_at = now

    def kill(self) -> None:
        if self._current is not None:
            self._current.kill()

    def _spawn(self) -> None:
        site = self._site
        lighthouse = self._current = Lighthouse(f"lighthouse{next(site.numbers)}")

        def settle(started: Future[tuple[ProcessId, str]]) -> None:
            if lighthouse is not self._current:
                return
            if (error := started.exception()) is not None:
                return self._drop(str(error))
            lighthouse.process, lighthouse.url = started.result()
            self._budget.failures_in_a_row = 0
            site.emit("lighthouse_started", pid=lighthouse.process.pid, address=lighthouse.url)

        site.loop.offload(lambda: lighthouse.spawn(site.job, site.controller, site.reports), settle)

    def _drop(self, detail: str) -> None:
        lighthouse, self._current = self._current, None
        assert lighthouse is not None
        self._site.loop.offload(lighthouse.stop)
        self._site.emit("lighthouse_failed", detail=detail)
        if self._budget.record_failure(0) is None:
            self._site.on_failure(None, Failure("fatal", f"The Lighthouse cannot be started: {detail}"))
