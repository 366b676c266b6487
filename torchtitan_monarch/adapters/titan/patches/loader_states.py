"""The dataloaders' states in a checkpoint of plain TorchTitan, read without building a loader for each.

Remove when DCP can load a subtree, with no template, through public names.
"""

from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint._storage_utils import _storage_setup


def read_loader_states(path: str) -> dict[str, Any]:
    """Those of all ranks, in one dictionary."""
    reader: Any = _storage_setup(None, path, reader=True)
    metadata = reader.read_metadata()
    flat = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype) if hasattr(entry, "size") else ""
        for key, entry in metadata.state_dict_metadata.items()
        if key.startswith("dataloader.")
    }
    if not flat:
        return {}
    dcp.load(flat, storage_reader=reader, no_dist=True)
    return unflatten_state_dict(flat, metadata.planner_data)["dataloader"]
