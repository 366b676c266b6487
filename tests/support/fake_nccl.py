"""A fake of torch 2.16's NCCL backend, which needs a GPU and a torch that the tests do not have.

It keeps the order of events in torch's `nccl2` sources with TORCH_NCCL_BLOCKING_WAIT set, and moves no data.
"""

import threading
import weakref
from datetime import timedelta
from types import SimpleNamespace


class Script:
    """Lets a test hold one backend inside its calls, and records what would have crashed a process."""

    def __init__(self):
        self.num_aborts = 0
        self.misuses = []
        self.backend = None
        self.timeout = None
        self.peers_have_reduced = False
        calls = ("connect", "allreduce", "is_completed", "abort")
        self.entered = {call: threading.Event() for call in calls}
        self.may_leave = {call: threading.Event() for call in calls}
        for event in self.may_leave.values():
            event.set()

    def pass_through(self, call):
        self.entered[call].set()
        assert self.may_leave[call].wait(60)


class FakeWork:
    def __init__(self, backend):
        self._backend = weakref.ref(backend)  # A plain pointer in torch.
        self._script = backend.script

    def is_completed(self):
        self._script.pass_through("is_completed")
        return self._live_backend().has_error or self._script.peers_have_reduced

    def wait(self):
        backend = self._live_backend()
        if backend.has_error:
            backend.abort_communicator()
            raise RuntimeError("NCCL operation failed")

    def __del__(self):
        self._live_backend()

    def _live_backend(self):
        if self._backend() is None:
            self._script.misuses.append("a work has outlived its backend")
        return self._backend()


def backend_class(script):
    class FakeBackend:
        class Options:
            def __init__(self):
                self.config = SimpleNamespace(blocking=True)
                self._timeout = timedelta(minutes=10)

        def __init__(self, store, rank, size, options):
            self.script = script
            self.has_error = False
            self.has_communicator = False
            script.backend = weakref.ref(self)
            script.timeout = options._timeout

        def eager_connect_single_device(self, device):
            script.pass_through("connect")
            self.has_communicator = True

        def allreduce(self, tensors, options):
            script.pass_through("allreduce")
            if self.has_error:
                script.misuses.append("an all-reduce has used an aborted communicator")
            return FakeWork(self)

        def abort(self):
            self.has_error = True
            self.abort_communicator()

        def abort_communicator(self):
            """No lock guards this, and the communicator is forgotten only afterwards."""
            if self.has_communicator:
                script.num_aborts += 1
                script.pass_through("abort")
                self.has_communicator = False

    return FakeBackend
