"""Runs Hugging Face's `Trainer` as a replica. Begin with `mixin.py`."""
