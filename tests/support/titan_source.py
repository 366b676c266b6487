"""The source of the installed TorchTitan."""

import importlib.util
from pathlib import Path


def source_files():
    """Yield the path and the text of each file that `Trainer` and the shipped models can use."""
    root = Path(importlib.util.find_spec("torchtitan").origin).parent
    for path in sorted(root.rglob("*.py")):
        relative = path.relative_to(root)
        if relative.parts[0] not in ("experiments", "rl"):
            yield relative.as_posix(), path.read_text()
