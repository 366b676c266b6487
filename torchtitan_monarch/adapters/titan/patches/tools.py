"""Replace a name that TorchTitan's modules import by value."""

import sys


def rebind(name: str, old: object, new: object) -> None:
    """Point `name` at `new` in every loaded TorchTitan module where it is `old`.

    The defining module is one of them, so modules that load later get `new` as well.
    """
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("torchtitan.") and module is not None and vars(module).get(name) is old:
            setattr(module, name, new)
