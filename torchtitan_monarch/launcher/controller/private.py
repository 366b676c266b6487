"""Private names of Monarch that have no public equivalent. Remove each when it gets one."""

from typing import Any


def forget_proc_mesh(controller: Any, host_mesh: Any, proc_mesh: Any) -> None:
    """Monarch keeps every mesh that it ever spawned, so each restart would leak one."""
    for child in list(controller._children or ()):
        if child is proc_mesh or getattr(child, "_proc_mesh", None) is proc_mesh:
            controller._children.remove(child)
    host_mesh._proc_meshes[:] = [mesh for mesh in host_mesh._proc_meshes if mesh is not proc_mesh]
    host_mesh._pending_spawns.clear()
