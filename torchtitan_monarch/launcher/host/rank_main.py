"""A rank's process from its start, forked or not: it records its pid and becomes a Monarch proc."""

import os
import runpy
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from torchtitan_monarch.launcher.host import frozen_ranks, proxy
from torchtitan_monarch.launcher.host.pid_folder import PidFolder

if TYPE_CHECKING:
    from monarch._rust_bindings.monarch_hyperactor.host_mesh import BootstrapCommand

_PYTHON, _PROXY = "TORCHTITAN_MONARCH_PYTHON", "TORCHTITAN_MONARCH_PROXY"


def worker_environment() -> dict[str, str]:
    """What `command` needs in the Monarch worker that runs it, whose paths may not be the controller's."""
    return {_PYTHON: sys.executable, _PROXY: str(Path(proxy.__file__).absolute())}


def command() -> "BootstrapCommand":
    """The `bootstrap_command` of a mesh of ranks."""
    from monarch._rust_bindings.monarch_hyperactor.host_mesh import BootstrapCommand

    return BootstrapCommand("/bin/sh", None, ["-c", f'exec "${_PYTHON}" -I -S "${_PROXY}"'], {})


def main() -> None:
    frozen_ranks.begin_record(PidFolder.of(os.environ).add("rank"))
    runpy.run_module("monarch._src.actor.bootstrap_main", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
