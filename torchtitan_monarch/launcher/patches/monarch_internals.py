"""Wraps the private names of Monarch 0.7 that the launcher needs, and the hooks that it sets in Monarch."""

import contextlib
import os
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from monarch._rust_bindings.monarch_hyperactor.host_mesh import BootstrapCommand
    from monarch.actor import HostMesh, ProcMesh


def bootstrap_command(shell_line: str) -> "BootstrapCommand":
    """Return the `bootstrap_command` under which `spawn_procs` starts each process by a line of shell.

    Why: our ranks are forked from a template, and the class of that argument is only in Monarch's bindings.

    Remove when `monarch.actor` exports `BootstrapCommand`.
    """
    from monarch._rust_bindings.monarch_hyperactor.host_mesh import BootstrapCommand

    return BootstrapCommand("/bin/sh", None, ["-c", shell_line], {})


def become_proc() -> None:
    """Run, in this process, the module with which Monarch starts each process of a mesh.

    Why: a forked rank cannot execute Monarch's own command without losing the template's imports.

    Remove when Monarch has a public entry point for a process that another program has started.
    """
    runpy.run_module("monarch._src.actor.bootstrap_main", run_name="__main__", alter_sys=True)


def forget_proc_mesh(host_mesh: "HostMesh", proc_mesh: "ProcMesh") -> None:
    """Drop Monarch's references to a mesh that has been stopped.

    Why: Monarch keeps every mesh that it ever spawned, so each restart would leak a mesh.

    Remove when `ProcMesh.stop` drops those references itself.
    """
    import monarch.actor

    client = monarch.actor.context().actor_instance
    for child in list(client._children or ()):
        if child is proc_mesh or getattr(child, "_proc_mesh", None) is proc_mesh:
            client._children.remove(child)
    host_mesh._proc_meshes[:] = [mesh for mesh in host_mesh._proc_meshes if mesh is not proc_mesh]
    host_mesh._pending_spawns.clear()


def report_mesh_failures(report: Callable[[str, str], None]) -> None:
    """Have Monarch call `report` with the name of each mesh that fails, and with its account of the failure.

    Why: Monarch's own hook ends this process at the first failure of any mesh.

    Remove when a client that is no actor can supervise its meshes without replacing that hook.
    """
    import monarch.actor

    monarch.actor.unhandled_fault_hook = lambda failure: report(failure.mesh_name, failure.report())


@contextlib.contextmanager
def quiet_start() -> Iterator[None]:
    """Keep Monarch's noise off the console. Wrap the first use of Monarch in it.

    Why: Monarch names a log file on the console, although little goes there. And each thread that is waiting
    for Monarch when the process exits would print a traceback.

    Remove when Monarch has a setting for that line, and closes its event loops cleanly at exit.
    """
    report_unraisable = sys.unraisablehook

    def unless_from_exit(event: "sys.UnraisableHookArgs") -> None:
        if str(event.exc_value) != "Cannot close a running event loop":
            report_unraisable(event)

    sys.unraisablehook = unless_from_exit
    with tempfile.TemporaryFile() as caught, open(os.dup(2), "wb") as stderr:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            caught.seek(0)
            stderr.writelines(line for line in caught if not line.startswith(b"Monarch internal logs"))
