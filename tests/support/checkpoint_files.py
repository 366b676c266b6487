"""Makes, damages and compares what is in a checkpoint folder."""

import json
import pickle

from torchtitan_monarch.store.schemas import CHECKPOINT_FORMAT, JobLayout, Manifest


def flip_a_bit(checkpoint):
    data = next(checkpoint.glob("*.distcp"))
    contents = bytearray(data.read_bytes())
    contents[len(contents) // 2] ^= 1
    data.write_bytes(contents)


def write_plain(path):
    """The files by which TorchTitan knows a checkpoint of its own. It cannot be loaded."""
    path.mkdir(parents=True)
    (path / ".metadata").write_bytes(pickle.dumps(str(path)))
    (path / "__0_0.distcp").write_text("weights")
    return path


def contents_of(*folders):
    return {file: file.read_bytes() for folder in folders for file in folder.iterdir()}


def read_tensors(checkpoint):
    """Those that do not depend on the number of ranks: the model, its optimizer and the outer state."""
    import torch
    import torch.distributed.checkpoint as dcp

    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in stored.items()
        if hasattr(entry, "size") and not key.startswith("outer.rank")
    }
    dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
    return tensors


def read_everything(checkpoint):
    """Every key as torch's own loader reads it. A tensor is its dtype, its shape and its bytes.

    A rank's record loses what differs between two jobs that do the same.
    """
    import torch
    import torch.distributed.checkpoint as dcp

    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    values = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype) if hasattr(entry, "size") else None
        for key, entry in stored.items()
    }
    dcp.load(values, checkpoint_id=checkpoint, no_dist=True)
    for key in (key for key in stored if key.endswith(".record")):
        values[key] = json.loads(values[key])
        values[key]["ledger"]["commit"] |= {"id": "", "lighthouse": ""}
    return {key: bits_of(value) if torch.is_tensor(value) else value for key, value in values.items()}


def bits_of(tensor):
    import torch

    return tensor.dtype, tensor.shape, tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes()


def layout_with(**fields):
    usual = {
        "num_ranks": 1, "num_replicas": 1, "semi_sync_method": "diloco", "sync_steps": 4, "num_fragments": 1,
        "data_ranks": None, "model": None, "sharding": None, "is_indexed": False, "batch_tokens": None,
    }  # fmt: skip
    return JobLayout(**usual | fields)


def manifest_with(**fields):
    usual = {
        "format": CHECKPOINT_FORMAT, "step": 1, "epoch": 0, "form": "dcp", "job": "job", "run": "",
        "load_step": -1, "digest": None, "digest_version": 2, "writer": 0, "layout": layout_with(),
        "lr": None, "files": {}, "settings": {},
    }  # fmt: skip
    return Manifest(**usual | fields)
