"""Settings: the dataclasses, and TOML laid over a TorchTitan recipe."""
