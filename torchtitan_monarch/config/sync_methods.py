"""The one table of the sync methods. The config's validation and each rank both read it."""

from typing import TYPE_CHECKING, Literal

SYNC_METHODS = {
    "diloco": "torchtitan_monarch.ft.methods.diloco:DiLoCo",
    "local_sgd": "torchtitan_monarch.ft.methods.local_sgd:LocalSGD",
    "none": "torchtitan_monarch.ft.methods.exact:ExactMode",
}
"""For each value of `fault_tolerance.semi_sync_method`, its subclass of `SyncMethod`, as `module:class`."""

if TYPE_CHECKING:
    SyncMethodName = str
else:
    SyncMethodName = Literal[tuple(SYNC_METHODS)]
