"""Settings: our dataclasses, and how TOML and flags are read and laid over any dataclass."""
