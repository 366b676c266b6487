"""These helpers replace a name for TorchTitan alone, and leave it as it is for the rest of the process.

Why: the patches in this package need them.

Remove when no patch does.
"""

import sys
from types import ModuleType


def rebind(name: str, old: object, new: object) -> None:
    """Point `name` at `new` in every loaded TorchTitan module where it is `old`.

    TorchTitan's modules import many names by value. The defining module is rebound too, so modules that load
    later get `new` as well.
    """
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("torchtitan.") and module is not None and vars(module).get(name) is old:
            setattr(module, name, new)


def override_in(importer: ModuleType, library: str, **overrides: object) -> None:
    """Give `importer` other values for some names of a library that it has imported as a whole.

    Every other name is looked up in the real library at each use, so later imports and patches are seen.
    """
    proxy = _ForwardingModule(getattr(importer, library))
    vars(proxy).update(overrides)
    setattr(importer, library, proxy)


class _ForwardingModule(ModuleType):
    def __init__(self, module: ModuleType) -> None:
        super().__init__(module.__name__, module.__doc__)
        self._forwarded = module

    def __getattr__(self, name: str) -> object:
        return getattr(self._forwarded, name)
