"""The one table of the sync methods. The config's validation and each rank both read it."""

from typing import TYPE_CHECKING, Literal

SYNC_METHODS = {
    "diloco": "torchtitan_monarch.ft.methods.diloco:DiLoCo",
    "local_sgd": "torchtitan_monarch.ft.methods.local_sgd:LocalSGD",
    "none": "torchtitan_monarch.ft.methods.exact:ExactMode",
}
"""For each value of `fault_tolerance.semi_sync_method`, its subclass of `SyncMethod`, as `module:class`."""

EXACT_MODE = "none"
"""The method of a config that neither names one nor sets any of `ROUND_KEYS`."""

TITLES = {"diloco": "DiLoCo", "local_sgd": "Local SGD", "none": "Exact mode"}

OUTER_KEYS = ("outer_lr", "outer_momentum", "outer_nesterov")
ROUND_KEYS = (
    "sync_steps", "num_fragments", "sync_delay_steps", "delta_dtype", "enable_host_offload",
    "enable_uneven_rounds", *OUTER_KEYS,
)  # fmt: skip
"""A config that sets one of these, to any value, and names no method gets DiLoCo."""

AS_IN_EXACT_MODE = {
    "num_fragments": 1,
    "sync_delay_steps": 0,
    "delta_dtype": "float32",
    "enable_host_offload": False,
    "enable_uneven_rounds": False,
}
"""For each key of a round, the one value that describes exact mode, which refuses any other."""

if TYPE_CHECKING:
    SyncMethodName = str
else:
    SyncMethodName = Literal[tuple(SYNC_METHODS)]
