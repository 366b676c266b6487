"""Runs the Lighthouse in a process of its own, on the controller's host."""

import os
from pathlib import Path

from monarch.actor import Actor, endpoint

from torchtitan_monarch.ft.lighthouse import Lighthouse
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.log_pipe import redirect_output
from torchtitan_monarch.launcher.processes import ProcessId
from torchtitan_monarch.store import run_folder


class LighthouseActor(Actor):
    """Holds TorchFT's Lighthouse. `hold` is the controller's hold on the run folder, which has the log."""

    def __init__(self, log: Path, hold: str) -> None:
        run_folder.take_over_hold(hold)
        redirect_output(log)

    @endpoint
    def serve(self, host: str) -> tuple[ProcessId, str]:
        """Start the Lighthouse on an address of this host. Returns its process and its URL."""
        self._lighthouse = Lighthouse(host)
        return processes.identify(os.getpid()), self._lighthouse.url
