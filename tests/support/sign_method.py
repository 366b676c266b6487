"""A toy sync method, whole in this file. `tests/jobs/test_new_sync_method.py` adds its name to the table."""

from torchtitan_monarch.ft.methods.local_sgd import LocalSGD

STEP = 2**-7


class SignDescent(LocalSGD):
    """Each commit moves each weight by `STEP`, the way that the replicas went. It counts the net moves."""

    def outer_state_names(self):
        return ("moves",)

    def merge(self, update, sgd):
        direction = update.average.float().sign()
        update.outer_state["moves"].sub_(direction)
        update.move(direction, STEP)
