"""Makes, damages and compares what is in a checkpoint folder."""

import pickle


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
