"""A rank's process starts here, forked or not. It records its pid and becomes a process of a Monarch mesh."""

import os
import sys
from pathlib import Path

from torchtitan_monarch.launcher.host import frozen_ranks, proxy
from torchtitan_monarch.launcher.host.pid_folder import PidFolder
from torchtitan_monarch.launcher.patches import environment, monarch_internals

_PYTHON = "TORCHTITAN_MONARCH_PYTHON"
_PROXY = "TORCHTITAN_MONARCH_PROXY"

SHELL_LINE = f'exec "${_PYTHON}" -I -S "${_PROXY}"'
"""A Monarch worker runs this line for each rank."""


def worker_environment() -> dict[str, str]:
    """Return the variables that `SHELL_LINE` reads. A worker's paths may differ from the controller's."""
    return {_PYTHON: sys.executable, _PROXY: str(Path(proxy.__file__).absolute())}


def main() -> None:
    environment.allow_additions_beside_threads()
    frozen_ranks.begin_record(PidFolder.of(os.environ).add("rank"))
    monarch_internals.become_proc()


if __name__ == "__main__":
    main()
