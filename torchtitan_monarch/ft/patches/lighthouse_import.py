"""TorchFT's Lighthouse server is loaded straight from its private extension module.

Why: the public name is `torchft.coordination.LighthouseServer`, but importing `torchft` imports torch. That
would add seconds to each restart of the Lighthouse, during which no sync can start.

Remove when `torchft.coordination` can be imported without torch.
"""

import importlib.machinery
import importlib.util
import sys
from typing import Protocol

_EXTENSION = "torchft._torchft"


class LighthouseServer(Protocol):
    """The package calls only these methods of TorchFT's class."""

    def __init__(
        self,
        bind: str,
        min_replicas: int,
        join_timeout_ms: int,
        quorum_tick_ms: int = ...,
        heartbeat_timeout_ms: int = ...,
    ) -> None: ...

    def address(self) -> str: ...

    def shutdown(self) -> None: ...


def server_class() -> type[LighthouseServer]:
    """Return TorchFT's class, which a later `import torchft` will share."""
    if _EXTENSION not in sys.modules:
        package = importlib.util.find_spec("torchft")
        assert package is not None
        spec = importlib.machinery.PathFinder.find_spec(_EXTENSION, package.submodule_search_locations)
        assert spec is not None and spec.loader is not None
        sys.modules[_EXTENSION] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_EXTENSION])
    found: type[LighthouseServer] = sys.modules[_EXTENSION].LighthouseServer
    return found
