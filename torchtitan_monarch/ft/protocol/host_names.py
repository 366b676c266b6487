"""Gives each host of a job a name of its own, also where several hosts are pods on one node.

The roster tells hosts apart by their names. Two pods on a node are lost one by one, and each can hold the
other's memory copies. So the first has the node's name, and the others are `NODE#2`, `NODE#3` and so on.
"""

import itertools
from collections.abc import Container

_MARK = "#"


def free_name(node: str, taken: Container[str]) -> str:
    """Return a name for one more host on that node."""
    numbered = (f"{node}{_MARK}{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([node], numbered) if name not in taken)


def node_of(host: str) -> str:
    return host.partition(_MARK)[0]
