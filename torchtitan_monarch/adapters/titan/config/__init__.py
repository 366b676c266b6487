"""A TOML file and flags, laid over a TorchTitan recipe. Importing it does not import torch."""
