"""Private upstream names that have no public equivalent. Remove each when it gets one."""

import importlib.machinery
import importlib.util
import sys
from typing import Any


def owner_of(config: Any) -> type:
    """The class that a TorchTitan config builds."""
    return config._owner


def lighthouse_server_class() -> Any:
    """`torchft.coordination.LighthouseServer` without importing `torchft`, which imports torch.

    That would add seconds to each restart of the Lighthouse, during which no sync can start.
    """
    name = "torchft._torchft"
    if name not in sys.modules:
        package = importlib.util.find_spec("torchft")
        assert package is not None
        spec = importlib.machinery.PathFinder.find_spec(name, package.submodule_search_locations)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name].LighthouseServer


def forget_proc_mesh(controller: Any, host_mesh: Any, proc_mesh: Any) -> None:
    """Monarch keeps every mesh that it ever spawned, so each restart would leak one."""
    for child in list(controller._children or ()):
        if child is proc_mesh or getattr(child, "_proc_mesh", None) is proc_mesh:
            controller._children.remove(child)
    host_mesh._proc_meshes[:] = [mesh for mesh in host_mesh._proc_meshes if mesh is not proc_mesh]
    host_mesh._pending_spawns.clear()
