"""Our docs and TOML files use TorchTitan 0.3's keys, and this package makes them work on 0.4."""
