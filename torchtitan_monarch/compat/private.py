"""Private upstream names that have no public equivalent. Remove each when it gets one."""

from typing import Any


def owner_of(config: Any) -> type:
    """The class that a TorchTitan config builds."""
    return config._owner


def forget_proc_mesh(host_mesh: Any, proc_mesh: Any) -> None:
    """A Monarch `HostMesh` keeps every mesh that it ever spawned, so each restart would leak one."""
    host_mesh._proc_meshes[:] = [mesh for mesh in host_mesh._proc_meshes if mesh is not proc_mesh]
    host_mesh._pending_spawns.clear()
