"""This package reads and writes Hugging Face models' files. It needs neither transformers nor TorchTitan.

- `architecture.py` reads and writes `config.json`.
- `files.py` finds, fetches and checks a pretrained model.
- `weights.py` converts weights between transformers' layout and TorchTitan's.
- `writing.py` exports a checkpoint.
"""
