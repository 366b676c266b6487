"""Runs a PyTorch script as a replica. `loop.Run` and the Hugging Face mixin are built on `steps.py`."""
