"""This package has our settings' dataclasses, and lays TOML files and flags over any tree of dataclasses."""
