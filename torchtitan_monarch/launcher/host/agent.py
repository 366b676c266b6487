"""The job's small actors: an agent on each host, and the Lighthouse."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from monarch.actor import Actor, current_rank, endpoint

from torchtitan_monarch import rocm
from torchtitan_monarch.ft.runtime import lighthouse
from torchtitan_monarch.launcher import processes, stacks
from torchtitan_monarch.launcher.messages import ProcessId, Report, sender
from torchtitan_monarch.launcher.schedulers.base import Placement

_PULSE_SECONDS = 1.0
_WATCH_SECONDS = 0.02


def _keep_pulsing(name: str, send: Callable[[Report], None]) -> None:
    report = Report(name, current_rank().rank, "pulse")

    def pulse() -> None:
        while True:
            send(report)
            time.sleep(_PULSE_SECONDS)

    threading.Thread(target=pulse, name="pulse", daemon=True).start()


class AgentActor(Actor):
    """Does on its host what a hung or dead rank cannot. It never imports torch."""

    def __init__(self, name: str, reports: Any) -> None:
        self._send = sender(reports)
        _keep_pulsing(name, self._send)
        self._dying: list[ProcessId] = []
        self._stacks: list[stacks.StackReader] = []
        self._watched = ""

    @endpoint
    def watch(self, worker: str, ranks_by_host: list[list[ProcessId]]) -> None:
        """Report the first of this host's ranks to die. Monarch would take minutes."""
        host = current_rank().rank
        ranks, self._watched = ranks_by_host[host], worker
        self._stacks = [stacks.StackReader(process) for process in ranks]

        def keep_watching() -> None:
            while True:
                ended = {rank: processes.how_ended(p) for rank, p in enumerate(ranks, host * len(ranks))}
                if self._watched != worker:
                    return
                for rank, detail in ended.items():
                    if detail is not None:
                        return self._send(Report(worker, rank, "died", {"detail": detail}))
                time.sleep(_WATCH_SECONDS)

        threading.Thread(target=keep_watching, name="watch", daemon=True).start()

    @endpoint
    def put_down(self, ranks_by_host: list[list[ProcessId]], dump_stacks: bool) -> list[str]:
        """Kill this host's ranks. Returns each one's stacks, as it crashed or as it is now."""
        ranks, self._watched = ranks_by_host[current_rank().rank], ""
        readers, self._stacks = self._stacks, []
        if dump_stacks:
            stacks.request(readers)
        self._dying = [victim for process in ranks for victim in processes.kill_tree(process)]
        return [reader.take() for reader in readers]

    @endpoint
    def check(self, placement: Placement) -> str | None:
        """What would keep a replica from starting here again, if anything."""
        if not processes.wait_for_exit(self._dying):
            return "a killed process does not exit"
        return rocm.probe_devices(placement.devices, placement.shares_devices)


class LighthouseActor(Actor):
    def __init__(self, name: str, log: Path, reports: Any) -> None:
        processes.redirect_output(log)
        _keep_pulsing(name, sender(reports))

    @endpoint
    def serve(self, host: str) -> tuple[ProcessId, str]:
        self._server, url = lighthouse.start(f"{host}:0")
        return processes.identify(os.getpid()), url
