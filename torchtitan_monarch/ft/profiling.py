"""The spans that name each phase of a step, a sync, a save and a heal in torch's profiler."""

import contextlib
from collections.abc import Iterator

from torch.profiler import record_function

from torchtitan_monarch.ft.patches.private_names import is_profiling


@contextlib.contextmanager
def profiler_span(name: str) -> Iterator[None]:
    """Have a profile show the block, or the decorated function, under this name.

    `record_function` calls two of torch's operators even with no profiler, and each call gives up the GIL. A
    sync has a dozen spans on threads that wait for each other, so they are left out unless a profiler runs.
    """
    with record_function(name) if is_profiling() else contextlib.nullcontext():
        yield
