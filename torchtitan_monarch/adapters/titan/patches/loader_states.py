"""These patches read the states of TorchTitan's dataloaders, from a checkpoint or from a peer."""

import io
import pickle
from typing import NoReturn

import torch

from torchtitan_monarch.adapters.titan.patches.tools import override_in
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store.cursors import StateDict


def read_loader_states(path: str) -> StateDict:
    """Return the loader states of all ranks in a checkpoint, in one dictionary.

    Why: DCP's public API loads only into a template, and making that would take a loader for each rank.

    Remove when DCP can load a subtree, with no template, through public names.
    """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
    from torch.distributed.checkpoint._storage_utils import _storage_setup

    reader = _storage_setup(None, path, reader=True)
    assert isinstance(reader, dcp.StorageReader)
    metadata = reader.read_metadata()
    flat: dict[str, object] = {}
    for key, entry in metadata.state_dict_metadata.items():
        if not key.startswith("dataloader."):
            continue
        if isinstance(entry, dcp.TensorStorageMetadata):
            flat[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
        else:
            flat[key] = ""
    if not flat:
        return {}
    dcp.load(flat, storage_reader=reader, no_dist=True)
    return unflatten_state_dict(flat, metadata.planner_data)["dataloader"]


def unpickle_only_plain_values() -> None:
    """Keep the cursor of a Hugging Face stream from running code as it is loaded.

    Why: TorchTitan 0.4 unpickles that cursor, and ours comes from a peer or from a disk.

    Remove when TorchTitan no longer pickles it.
    """
    from torchtitan.components.data import sources

    override_in(sources, "pickle", loads=lambda data: _PlainUnpickler(io.BytesIO(data)).load())


class _PlainUnpickler(pickle.Unpickler):
    """Reads numbers, text and containers, and refuses to import or call anything."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ConfigError(
            f"The place in the Hugging Face stream holds a {module}.{name}, which cannot be loaded safely. "
            'Set checkpoint.exclude_from_loading = ["dataloader"] to read from the start.'
        )
