"""Some settings of TorchTitan 0.3 have only another name in 0.4. Importing this does not import torch."""

import re
from collections.abc import Iterable

# TorchTitan 0.3's name for a setting or a table, and its name in 0.4. The first match wins.
RENAMED_IN_0_4 = {
    "training.max_norm": "optim.max_norm",
    "training.gc_freq": "garbage_collector.gc_freq",
    "training.gc_debug": "garbage_collector.debug",
    "lr_scheduler": "optim.lr_scheduler",
    "checkpoint.create_seed_checkpoint": "create_seed_checkpoint",
    "checkpoint": "checkpointer",
    "parallelism.module_fqns_per_model_part": "parallelism.pipeline_parallel_module_fqns_per_model_part",
}
# A file's `seq_len` also changes the batch, so it is not simply renamed. Its value does mean the same.
_STORED_NAMES = RENAMED_IN_0_4 | {"training.seq_len": "training.max_context_length"}


def key_in_0_4(key: str) -> str:
    """Return the key that a translation gives to one of 0.3's, which need not be a setting."""
    return _renamed(key, RENAMED_IN_0_4.items())


def stored_key(key: str) -> str:
    """Return the name under which a checkpoint records a setting, which is 0.3's wherever 0.3 has one."""
    if match := re.fullmatch(r"optim\.optimizer\.optimizers\.(\d+)\.(.+)", key):
        index, name = match.groups()
        if name != "pattern":
            name = f"optimizer_kwargs.{name}"
        return f"optimizer.param_groups.{index}.{name}"
    return _renamed(key, ((new, old) for old, new in _STORED_NAMES.items()))


def _renamed(key: str, names: Iterable[tuple[str, str]]) -> str:
    """Apply the first pair of names that begins with the key, or with a table that holds it."""
    for before, after in names:
        if f"{key}.".startswith(f"{before}."):
            return after + key.removeprefix(before)
    return key
