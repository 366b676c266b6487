"""A short hash of plain values, which is the same in every process. Checkpoints store some of them."""

import xxhash

NOT_FINITE = "nan-"
"""Begins the digest of a state that is not finite, which needs no second opinion to be known as corrupt."""


def hash_of(value: object) -> str:
    """Hash the value's `repr`. A hash that is stored must cover only built-in types, whose names stay."""
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
