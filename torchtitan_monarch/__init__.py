"""Fault-tolerant TorchTitan training. The public API is in `torchtitan_monarch.plugin`."""
