"""This package makes TorchTitan the trainer of a replica. Importing it does not import torch.

The code is written for TorchTitan 0.4. `compat/` makes 0.3 look like that release and translates older keys,
and `patches/` has every monkeypatch and private upstream name.
"""
